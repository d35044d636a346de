#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include <twinmem/runtime/detail/optim/cpu_share_tuner.h>
#include <twinmem/runtime/detail/optim/slot.h>
#include <twinmem/runtime/detail/optim/step_control.h>

namespace twinmem::detail {

/// Gives a part of each step's updates to the CPU, and brings their weights back to the device in
/// time. Calls need the Lock.
class CpuShare {
 public:
  /// Without a `fixed` share, it is tuned while training.
  explicit CpuShare(std::optional<double> fixed) : fixed_(fixed) {}

  [[nodiscard]] double share() const { return fixed_.value_or(tuner_.balance().share()); }
  [[nodiscard]] bool tuning() const { return !fixed_ && !tuner_.balance().settled(); }

  /// Call it once a step, with the slots whose updates are pending, in the order in which they will
  /// be needed. Returns those that the CPU should update.
  std::vector<Slot*> choose(Engine& engine, const std::vector<Slot*>& pending);
  /// Queues their updates. If the host is full, the rest stay with the device.
  void start(Engine& engine, const std::vector<Slot*>& chosen, const StepControl& control,
             std::uint32_t seed);
  /// Holds the compute stream until the CPU has updated `slot`.
  void await(Engine& engine, const Slot& slot);
  /// No update of the step is pending any more.
  void finish_step(Engine* engine);
  /// The engine stops managing. `in_use` says that updates of another engine are still pending.
  void forget_engine(bool in_use);

 private:
  std::optional<double> fixed_;
  CpuShareTuner tuner_;
  std::shared_ptr<CpuEffort> effort_;
  /// The host's copy of `StepControl::decided`.
  HostArena::Lease decided_;
  /// The slots whose new weights have not started back to the device, in order of need.
  std::deque<const Slot*> to_reload_;
  /// The bytes of the weights that have started back and have not been needed yet.
  std::int64_t reloading_bytes_ = 0;
};

}  // namespace twinmem::detail
