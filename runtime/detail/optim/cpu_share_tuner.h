#pragma once

#include <cstdint>
#include <memory>

#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/runtime/detail/optim/cpu_share_search.h>

namespace twinmem::detail {

/// Elements a second that the CPU updates, with bf16 weights and fp32 moments, over `count` of
/// them.
TWINMEM_API double measure_cpu_update_rate(std::int64_t count);

/// Times steady iterations for a CpuShareSearch, without ever waiting for the device. Calls need
/// the Lock.
class CpuShareTuner {
 public:
  [[nodiscard]] const CpuShareSearch& search() const { return search_; }
  /// At the end of a step. `link_bytes` is what updating all `elements` on the CPU would keep off
  /// the link, each way.
  void after_step(Engine& engine, std::int64_t elements, std::int64_t link_bytes);
  /// When the last update of a step has been launched.
  void after_updates();

 private:
  struct Timing {
    explicit Timing(const std::shared_ptr<DeviceState>& on)
        : device(on),
          step(on->streams(), Stream::Compute),
          updates(on->streams(), Stream::Compute) {}

    std::shared_ptr<DeviceState> device;
    Stopwatch step;
    Stopwatch updates;
    /// The iteration that the lap covers, once that has ended.
    std::int64_t iteration = -1;
  };

  void read_timing(Engine& engine, std::int64_t elements, std::int64_t link_bytes);

  CpuShareSearch search_;
  std::unique_ptr<Timing> timing_;
  /// The first iteration that ran at the present share.
  std::int64_t first_iteration_ = 0;
  std::int64_t slack_bytes_ = 0;
  double cpu_rate_ = 0;
};

}  // namespace twinmem::detail
