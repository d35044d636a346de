#pragma once

#include <cstdint>
#include <memory>

#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/runtime/detail/optim/cpu_share_search.h>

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
};

/// Times steady iterations for a CpuShareSearch, without ever waiting for the device. Calls need
/// the Lock.
class CpuShareTuner {
 public:
  [[nodiscard]] const CpuShareSearch& search() const { return search_; }
  /// Call it at the end of each step.
  void after_step(Engine& engine, const CpuWorkload& workload);
  /// Call it when the last update of a step has been launched.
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

  void compare_work(const Engine& engine);
  void read_timing(Engine& engine, const CpuWorkload& workload);

  CpuShareSearch search_;
  std::unique_ptr<Timing> timing_;
  /// The first iteration that ran at the present share.
  std::int64_t first_iteration_ = 0;
  std::int64_t slack_bytes_ = 0;
  double cpu_rate_ = 0;
  /// The work of the last iteration, or zero if that was not steady.
  double work_ = 0;
  bool work_varies_ = false;
};

}  // namespace twinmem::detail
