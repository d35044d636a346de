#pragma once

#include <cstdint>
#include <vector>

#include <twinmem/placement/detail/schedule/timetable.h>

// Note [Joining a plan]
// ~~~~~~~~~~~~~~~~~~~~~
// After a skipped pass or under a new plan, some tensors are on the device that the plan has on the
// host (*strays*), and others are *missing*. Swapping them all at once would often drop a tensor
// just before its use, to fetch one that is needed much later. So a stray that is needed sooner
// than a missing tensor stays, in that one's room. When the plan would have fetched the stray, the
// link is free, and the missing tensor comes in its place. Each tensor is back on the plan after
// its next use.
namespace twinmem::detail {

struct Joining {
  struct LateFetch {
    /// Counted from the period of the join.
    std::int32_t periods_ahead = 0;
    TensorId id = 0;
  };

  /// To be ordered at once, fetches in order of need.
  std::vector<PlannedMove> moves;
  /// The soonest first.
  std::vector<LateFetch> late_fetches;
  /// The strays that stay.
  std::vector<TensorId> strays;
};

/// What brings `tensors` onto the timetable from `period` on. See Note [Joining a plan].
Joining join_plan(const Timetable& timetable, const Trace& trace, std::int32_t period,
                  std::vector<Candidate> tensors);

}  // namespace twinmem::detail
