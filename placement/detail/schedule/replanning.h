#pragma once

#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <vector>

#include <twinmem/placement/detail/schedule/timetable.h>

namespace twinmem::detail {

/// Keeps a timetable up to date with a trace whose uses stay the same, and with the limits.
///
/// A long trace is searched on another thread, while the old plan or a quick one serves. The result
/// takes over when the next iteration begins, however soon it was ready, so that what moves never
/// depends on the speed of a thread.
class Replanning {
 public:
  /// Only the `first` trace of a policy is searched at once. Another may not come again.
  explicit Replanning(bool first) : first_(first) {}

  /// Call it at each adjustment on the trace. Returns whether the timetable is a new one.
  bool update(const PlacementContext& context);
  /// Null if there is none yet, or if everything fits.
  [[nodiscard]] const Timetable* timetable() const {
    return timetable_ && !timetable_->schedule.plans.empty() ? &*timetable_ : nullptr;
  }

 private:
  bool review(const PlacementContext& context);
  [[nodiscard]] bool shrunk(const std::vector<std::int64_t>& room) const;
  [[nodiscard]] bool grown(const std::vector<std::int64_t>& room) const;

  /// What was last reviewed.
  std::shared_ptr<const Trace> trace_;
  PlacementLimits limits_;
  /// Each period's room when the timetable was made.
  std::vector<std::int64_t> room_;
  std::optional<Timetable> timetable_;
  std::future<Timetable> coming_;
  std::int64_t last_index_ = -1;
  int shrinkings_ = 0;
  bool first_;
  /// The timetable is a quick one, and a search is to follow.
  bool provisional_ = false;
};

}  // namespace twinmem::detail
