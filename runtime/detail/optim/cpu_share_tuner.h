#pragma once

#include <cstdint>
#include <deque>
#include <memory>

#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/runtime/detail/optim/cpu_share_balance.h>
#include <twinmem/runtime/detail/optim/executors.h>

namespace twinmem::detail {

/// How many elements a second the CPU updates by `rule`. It times a bf16 weight of `count` of them.
TWINMEM_API double measure_cpu_update_rate(const UpdateRule& rule, std::int64_t count);

/// The updates of one step that the CPU could take.
struct CpuWorkload {
  /// The rule of the largest weight, whose rate stands for all.
  const UpdateRule* rule = nullptr;
  std::int64_t elements = 0;
  /// What taking all of them would keep off the link, each way.
  std::int64_t link_bytes = 0;
  /// Their weights, and the part of their state that is still to be made.
  std::int64_t weight_bytes = 0;
  std::int64_t missing_state_bytes = 0;
};

/// Measures each step's updates for a CpuShareBalance. Only the first step waits for the device.
/// Calls need the Lock.
class CpuShareTuner {
 public:
  [[nodiscard]] const CpuShareBalance& balance() const { return balance_; }
  /// Call it in each step, before its updates start. The CPU is to report to the result, if any.
  std::shared_ptr<CpuEffort> begin_updates(Engine& engine, const CpuWorkload& workload);
  /// Call it when the last update of a step has been launched.
  void end_updates(Engine* engine);

 private:
  struct Timing {
    explicit Timing(const std::shared_ptr<DeviceState>& on)
        : device(on),
          step(on->streams(), Stream::Compute),
          updates(on->streams(), Stream::Compute) {}

    std::shared_ptr<DeviceState> device;
    Stopwatch step;
    Stopwatch updates;
    std::shared_ptr<CpuEffort> effort = std::make_shared<CpuEffort>();
    /// All that was fetched before the updates, and once they are over, during them.
    std::int64_t fetched_before_bytes = 0;
    std::int64_t fetched_bytes = -1;
    /// The iteration of the next step, once that has come.
    std::int64_t iteration = -1;
  };

  void guess(Engine& engine, const CpuWorkload& workload);
  void read_timing(Engine& engine, Timing& timing, const CpuWorkload& workload);
  /// For all of the updates.
  double cpu_seconds(const CpuWorkload& workload);
  [[nodiscard]] double link_bytes_saved(const CpuWorkload& workload,
                                        std::int64_t fetched_bytes) const;
  [[nodiscard]] double most_share(const Engine& engine, const CpuWorkload& workload) const;

  CpuShareBalance balance_;
  /// The oldest first. The device has not finished them yet.
  std::deque<Timing> timings_;
  std::int64_t steps_at_share_ = 0;
  std::int64_t unsteady_samples_ = 0;
  /// Beside a busy link.
  double cpu_elements_per_second_ = 0;
  bool guessed_ = false;
  bool share_is_new_ = false;
};

}  // namespace twinmem::detail
