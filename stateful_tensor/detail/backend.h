#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include <c10/core/Allocator.h>

#include <twinmem/stateful_tensor/detail/gauge.h>

namespace twinmem::detail {

/// `Compute` is PyTorch's current stream. The others are ours: one for each direction of copy, and
/// one that orders work for the CPU.
enum class Stream : std::uint8_t { Compute, ToDevice, ToHost, Cpu };
inline constexpr std::size_t kStreamCount = 4;

/// A backend's event. As in CUDA, a wait refers to the latest record before it.
using Event = void*;

/// Device memory, with the compute stream to whose pool it returns.
struct DeviceMemory {
  c10::DataPtr data;
  std::int64_t bytes = 0;
  void* pool = nullptr;
};

/// The seam between twinmem and a device. Above it there is one code path. Calls need the Lock,
/// except `allocated_bytes`, `owns` and `enter`. A refusal is a DeviceError.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual c10::Device torch_device() const = 0;
  /// The PCI address, such as "0000:1b:00.0". It is empty for a device that has none.
  [[nodiscard]] virtual std::string bus_id() const { return ""; }
  [[nodiscard]] Gauge& gauge() const { return *gauge_; }

  // Device memory. It comes from PyTorch's allocator, in the order of the compute stream.
  [[nodiscard]] virtual std::int64_t total_bytes() const = 0;
  [[nodiscard]] virtual std::int64_t cap_bytes() const = 0;
  virtual void set_cap_bytes(std::int64_t bytes) = 0;
  /// The part of the cap that plans must leave free, for fragmentation and for other processes. It
  /// is called between iterations.
  virtual std::int64_t measure_slack_bytes(bool /*steady*/) { return 0; }
  /// Says that a library such as NCCL has taken memory beside PyTorch's allocator, and may take
  /// `more_bytes`. The next `measure_slack_bytes` asks the driver again, and leaves that much free.
  virtual void leave_room_outside(std::int64_t /*more_bytes*/) {}
  [[nodiscard]] virtual std::int64_t allocated_bytes() const = 0;
  [[nodiscard]] virtual bool owns(const c10::DataPtr& data) const = 0;
  [[nodiscard]] virtual c10::Allocator* allocator() const = 0;
  /// Throws OutOfMemoryError.
  virtual DeviceMemory allocate(std::int64_t bytes) = 0;
  /// Takes charge of device memory that PyTorch has allocated on the compute stream.
  virtual DeviceMemory track(c10::DataPtr data, std::int64_t bytes) = 0;
  /// The reverse: the memory is PyTorch's again, for use on the compute stream.
  virtual c10::DataPtr untrack(DeviceMemory memory) { return std::move(memory.data); }
  /// The compute stream must already wait for every copy that touches `memory`.
  virtual void release(DeviceMemory memory) = 0;
  /// While the token lives, this thread's tensors are device memory. Only emulation needs it.
  virtual std::shared_ptr<void> enter() { return nullptr; }

  // Host memory. Once pinned, the device can address it through the same pointer.
  virtual bool pin(void* data, std::int64_t bytes) = 0;
  virtual void unpin(void* data, std::int64_t bytes) = 0;
  /// Pinned memory of the backend's own, where it cannot pin the caller's in that way. Else null.
  virtual void* allocate_pinned(std::int64_t /*bytes*/) { return nullptr; }
  virtual void free_pinned(void* /*data*/) {}
  /// Whether kernels can read all host copies. They cannot once pinning has failed.
  [[nodiscard]] virtual bool addresses_host() const { return true; }

  // Streams and events.
  /// Tells PyTorch's streams apart. It is the one that is current on this thread.
  [[nodiscard]] virtual const void* current_stream() const { return nullptr; }
  virtual Event create_event(bool timed) = 0;
  virtual void destroy_event(Event event) noexcept = 0;
  virtual void record(Event event, Stream stream) = 0;
  virtual void wait(Stream stream, Event event) = 0;
  virtual bool done(Event event) = 0;
  /// Holds the calling thread until `event`.
  void synchronize(Event event) {
    ++synchronizations_;
    block_until(event);
  }
  /// How often a thread was held until the device caught up, for any reason. A steady iteration
  /// never does that.
  [[nodiscard]] virtual std::int64_t synchronizations() const { return synchronizations_; }
  /// Whether work on the compute stream is being recorded into a graph instead of run.
  [[nodiscard]] virtual bool capturing() const { return false; }
  virtual double seconds_between(Event start, Event stop) = 0;
  /// The stream gives the direction.
  virtual void copy(Stream stream, void* to, const void* from, std::int64_t bytes) = 0;
  /// Runs `work` on the host in the order of `stream`. It must not throw or call the backend.
  virtual void run(Stream stream, std::function<void()> work) = 0;

  // Accesses that do not pass through the seam, for a backend that checks for races.
  virtual void note_compute_access(const void* /*data*/, std::int64_t /*bytes*/, bool /*write*/) {}
  virtual void note_cpu_access(const void* /*data*/, std::int64_t /*bytes*/, bool /*write*/) {}
  virtual void note_queued_cpu_access(const void* /*data*/, std::int64_t /*bytes*/,
                                      bool /*write*/) {}

 protected:
  /// Shared, because allocations can outlive the backend.
  std::shared_ptr<Gauge> gauge_ = std::make_shared<Gauge>();

 private:
  virtual void block_until(Event event) = 0;

  std::int64_t synchronizations_ = 0;
};

/// Zero in a build without CUDA.
int cuda_device_count();
int current_cuda_device();
std::unique_ptr<Backend> make_cuda_backend(int index);

}  // namespace twinmem::detail
