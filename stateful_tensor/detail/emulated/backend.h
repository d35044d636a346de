#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include <twinmem/stateful_tensor/detail/backend.h>
#include <twinmem/stateful_tensor/detail/base/worker.h>
#include <twinmem/stateful_tensor/detail/emulated/allocator.h>
#include <twinmem/stateful_tensor/detail/emulated/race_checker.h>

namespace twinmem::detail {

/// A strict stand-in for a GPU. Compute runs on the calling thread and each other stream on a
/// thread of its own. New and freed memory is filled with NaN bits, and every access is checked for
/// races.
class EmulatedBackend final : public Backend {
 public:
  /// What can be made to go wrong. A faulty `Wait` is hidden from the race checker; the others are
  /// refused.
  enum class Fault : std::uint8_t { Allocate, Pin, Copy, Wait };

  EmulatedBackend(std::int64_t total_bytes, double bytes_per_second);

  /// Fails the `nth` such operation from now (1 is the next), and with `lasting` all after it too.
  /// Zero turns it off.
  void inject_fault(Fault fault, std::int64_t nth, bool lasting = false);
  /// Whether the operation that `inject_fault` named has come.
  [[nodiscard]] bool fault_happened() const { return fault_happened_; }
  /// While it lags, `done` is false for every event, as for a host that is far ahead of a GPU.
  void set_lagging(bool lagging) { lagging_ = lagging; }
  /// Pretends that a CUDA graph is being captured.
  void set_capturing(bool capturing) { capturing_ = capturing; }

  [[nodiscard]] std::string name() const override { return "emulated"; }
  [[nodiscard]] c10::Device torch_device() const override { return c10::kCPU; }
  [[nodiscard]] std::int64_t total_bytes() const override { return total_bytes_; }
  [[nodiscard]] std::int64_t cap_bytes() const override { return pool_->cap_bytes; }
  void set_cap_bytes(std::int64_t bytes) override { pool_->cap_bytes = bytes; }
  [[nodiscard]] std::int64_t allocated_bytes() const override { return pool_->allocated_bytes; }
  [[nodiscard]] bool owns(const c10::DataPtr& data) const override;
  [[nodiscard]] c10::Allocator* allocator() const override;
  DeviceMemory allocate(std::int64_t bytes) override;
  DeviceMemory track(c10::DataPtr data, std::int64_t bytes) override;
  void release(DeviceMemory memory) override;
  std::shared_ptr<void> enter() override { return pool_->enter(); }

  bool pin(void* data, std::int64_t bytes) override;
  void unpin(void* data, std::int64_t bytes) override;

  Event create_event(bool timed) override;
  void destroy_event(Event event) noexcept override;
  void record(Event event, Stream stream) override;
  void wait(Stream stream, Event event) override;
  bool done(Event event) override;
  [[nodiscard]] bool capturing() const override { return capturing_; }
  double seconds_between(Event start, Event stop) override;
  void copy(Stream stream, void* to, const void* from, std::int64_t bytes) override;
  void run(Stream stream, std::function<void()> work) override;

  void note_compute_access(const void* data, std::int64_t bytes, bool write) override;
  void note_cpu_access(const void* data, std::int64_t bytes, bool write) override;
  void note_queued_cpu_access(const void* data, std::int64_t bytes, bool write) override;

 private:
  void block_until(Event event) override;
  bool faulty(Fault fault);

  std::int64_t total_bytes_;
  double bytes_per_second_;
  std::shared_ptr<EmulatedPool> pool_;
  RaceChecker races_;
  std::array<Worker, kStreamCount> workers_;
  Fault fault_ = Fault::Allocate;
  std::int64_t until_fault_ = 0;
  bool fault_lasts_ = false;
  bool fault_happened_ = false;
  bool lagging_ = false;
  bool capturing_ = false;
};

}  // namespace twinmem::detail
