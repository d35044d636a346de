#include <algorithm>
#include <numeric>
#include <utility>

#include <twinmem/placement/detail/schedule/timetable.h>

namespace twinmem::detail {
namespace {

/// Calls `visit(period, move)` for every move of the schedule, fetches in order of use.
template <typename Visit>
void each_move(const Gaps& gaps, const Schedule& schedule, Visit visit) {
  const std::int32_t count = gaps.period_count;
  const auto within = [count](std::int32_t period) {
    return period < count ? period : period - count;
  };
  for (const bool for_next_iteration : {false, true}) {
    for (std::size_t i = 0; i < schedule.plans.size(); ++i) {
      const Gap& gap = gaps.gaps[i];
      const std::int32_t at = schedule.plans[i].fetch_at;
      if (gap.dies || at == gap.to || (at < count && gap.to >= count) != for_next_iteration)
        continue;
      visit(within(at), PlannedMove{gap.id, MoveKind::Fetch});
    }
  }
  // Write-backs go in the order of their drops, so the postponed ones come first.
  std::vector<std::size_t> postponed;
  for (std::size_t i = 0; i < schedule.plans.size(); ++i) {
    if (schedule.plans[i].write_at > gaps.gaps[i].from) postponed.push_back(i);
  }
  std::stable_sort(postponed.begin(), postponed.end(), [&](std::size_t a, std::size_t b) {
    return schedule.plans[a].drop_at - schedule.plans[a].write_at <
           schedule.plans[b].drop_at - schedule.plans[b].write_at;
  });
  for (const std::size_t i : postponed) {
    visit(within(schedule.plans[i].write_at), PlannedMove{gaps.gaps[i].id, MoveKind::WriteBack});
  }
  for (const bool at_once : {true, false}) {
    for (std::size_t i = 0; i < schedule.plans.size(); ++i) {
      const Gap& gap = gaps.gaps[i];
      const GapPlan& plan = schedule.plans[i];
      if (plan.kept() || (plan.drop_at == gap.from) != at_once) continue;
      if (!at_once && plan.write_at == gap.from)
        visit(gap.from, PlannedMove{gap.id, MoveKind::WriteBack});
      visit(within(plan.drop_at), PlannedMove{gap.id, MoveKind::Drop});
    }
  }
}

}  // namespace

Timetable::Timetable(const Trace& trace, std::shared_ptr<const Gaps> traced_gaps,
                     const std::vector<std::int64_t>& room_bytes, Effort effort,
                     std::int64_t model_data_bytes)
    : gaps(std::move(traced_gaps)),
      schedule(make_schedule(trace, *gaps, room_bytes, effort, model_data_bytes)),
      first_move_(gaps->period_count + 1) {
  each_move(*gaps, schedule,
            [&](std::int32_t period, PlannedMove /*move*/) { ++first_move_[period + 1]; });
  std::partial_sum(first_move_.begin(), first_move_.end(), first_move_.begin());
  moves_.resize(first_move_.back());
  std::vector<std::int32_t> next = first_move_;
  each_move(*gaps, schedule,
            [&](std::int32_t period, PlannedMove move) { moves_[next[period]++] = move; });
}

}  // namespace twinmem::detail
