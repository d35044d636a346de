// Planning goes in three steps. Gaps are kept in order of the traffic they save for the room they
// take, leaving some headroom. The others get windows in that headroom: after a write, time for the
// copy to the host; before a use, time for the fetch. Last, fetches move earlier into what is left.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include <twinmem/placement/detail/room_curve.h>
#include <twinmem/placement/detail/schedule.h>

namespace twinmem::detail {
namespace {

/// What a copy costs beyond its bytes, as bytes. It makes small tensors the first to be kept.
constexpr double kCopyOverheadBytes = 128 << 10;

std::int64_t period_at(const Schedule& schedule, std::int64_t index) {
  const std::int64_t count = std::ssize(schedule.period_of);
  return schedule.period_of[index % count] + index / count * schedule.period_count;
}

void find_gaps(const Trace& trace, Schedule& schedule) {
  const std::int64_t count = std::ssize(trace.uses);
  std::vector<std::int64_t> previous(trace.tensors.size(), -1);
  std::vector<std::int64_t> freed_at(trace.tensors.size(), -1);
  schedule.gaps.resize(count);
  // The second lap finds the gaps that run into the next iteration.
  for (const std::int64_t lap : {std::int64_t{0}, count}) {
    auto freed = trace.frees.begin();
    for (std::int64_t i = 0; i <= count; ++i) {
      for (; freed != trace.frees.end() && freed->index <= i; ++freed) {
        if (freed_at[freed->id] < 0) freed_at[freed->id] = lap + i;
      }
      if (i == count) break;
      const TensorId id = trace.uses[i].id;
      const std::int64_t opened = std::exchange(previous[id], lap + i);
      const std::int64_t death = std::exchange(freed_at[id], -1);
      if (opened < 0 || opened >= count) continue;
      PlannedGap& gap = schedule.gaps[i];
      gap.id = id;
      gap.bytes = trace.tensors[id].bytes;
      gap.next_use = i;
      gap.written = trace.uses[opened].access != Access::Read;
      gap.dies = death >= 0 || trace.uses[i].access == Access::Create;
      gap.from = schedule.period_of[trace.uses[opened].released_at - 1] + 1;
      gap.to = period_at(schedule, death >= 0 ? death : lap + i);
      gap.from = std::min(gap.from, period_at(schedule, lap + i));
      gap.to = std::max(gap.to, gap.from);
      gap.drop_at = gap.from;
      gap.fetch_at = gap.to;
    }
  }
}

/// The room of each period, less the tensors that are pinned in it.
std::vector<std::int64_t> free_bytes(const Trace& trace, const Schedule& schedule,
                                     const PlacementLimits& limits) {
  std::vector<std::int64_t> pinned(schedule.period_count + 1);
  std::vector<std::int64_t> pinned_until(trace.tensors.size());
  std::vector<std::int64_t> free(schedule.period_count);
  for (std::int64_t i = 0; i < std::ssize(trace.uses); ++i) {
    const TensorUse& use = trace.uses[i];
    const std::int64_t from = std::max(schedule.period_of[i], pinned_until[use.id]);
    pinned_until[use.id] = schedule.period_of[use.released_at - 1] + 1;
    pinned[from] += trace.tensors[use.id].bytes;
    pinned[pinned_until[use.id]] -= trace.tensors[use.id].bytes;
    free[schedule.period_of[i]] = limits.room_beside(trace.non_model_bytes[i]) - trace.fixed_bytes;
  }
  std::partial_sum(pinned.begin(), pinned.end(), pinned.begin());
  for (std::size_t period = 0; period < free.size(); ++period) free[period] -= pinned[period];
  return free;
}

/// By how much the tightest period would overflow if every gap were kept.
std::int64_t overflow_bytes(const Schedule& schedule, const std::vector<std::int64_t>& free) {
  const std::int64_t count = schedule.period_count;
  std::vector<std::int64_t> held(2 * count + 1);
  for (const PlannedGap& gap : schedule.gaps) {
    held[gap.from] += gap.bytes;
    held[gap.to] -= gap.bytes;
  }
  std::partial_sum(held.begin(), held.end(), held.begin());
  std::int64_t most = 0;
  for (std::int64_t i = 0; i < count; ++i)
    most = std::max(most, held[i] + held[i + count] - free[i]);
  return most;
}

class Scheduler {
 public:
  Scheduler(Schedule& schedule, const std::vector<std::int64_t>& free)
      : gaps_(schedule.gaps), periods_(schedule.period_count), room_(free) {}

  void keep(std::int64_t headroom_bytes) {
    for (const std::int64_t i : best_first()) {
      PlannedGap& gap = gaps_[i];
      if (room_.reach_forward(gap.from, gap.to, gap.bytes + headroom_bytes) < gap.to) continue;
      room_.take(gap.from, gap.to, gap.bytes);
      gap.kept = true;
    }
  }

  /// A written tensor stays until `window_bytes` of later ones have started their copy to the host.
  void delay_drops(std::int64_t window_bytes, std::int64_t leave_bytes) {
    std::vector<PlannedGap*> queue;
    for (PlannedGap& gap : gaps_) {
      if (!gap.kept && gap.written) queue.push_back(&gap);
    }
    std::stable_sort(queue.begin(), queue.end(),
                     [](const PlannedGap* a, const PlannedGap* b) { return a->from < b->from; });
    const std::int64_t count = std::ssize(queue);
    std::int64_t end = 0;
    std::int64_t queued_bytes = 0;
    for (std::int64_t i = 0; i < count; ++i) {
      for (; end < i + count &&
             (end <= i || queued_bytes + queue[end % count]->bytes <= window_bytes);
           ++end) {
        queued_bytes += queue[end % count]->bytes;
      }
      PlannedGap& gap = *queue[i];
      const std::int64_t pushed_out = queue[end % count]->from + end / count * periods_;
      const std::int64_t wish = std::min(std::max(pushed_out, gap.from + 1), gap.fetch_at);
      const std::int64_t drop_at = room_.reach_forward(gap.drop_at, wish, gap.bytes + leave_bytes);
      if (drop_at > gap.drop_at) {
        room_.take(gap.drop_at, drop_at, gap.bytes);
        gap.drop_at = drop_at;
      }
      queued_bytes -= gap.bytes;
    }
  }

  /// Starts each fetch as early as the room allows, with at most `window_bytes` ahead of their use.
  /// Fetches keep their order of use, since the link serves them first come, first served.
  void advance_fetches(std::int64_t window_bytes) {
    std::vector<PlannedGap*> queue;
    for (PlannedGap& gap : gaps_) {
      if (!gap.kept && !gap.dies) queue.push_back(&gap);
    }
    const std::int64_t count = std::ssize(queue);
    if (count == 0) return;
    const auto earlier = [&](std::int64_t i) { return queue[(i + count) % count]; };
    std::int64_t oldest = 0;
    std::int64_t queued_bytes = 0;
    while (oldest > 1 - count && queued_bytes < window_bytes)
      queued_bytes += earlier(--oldest)->bytes;
    std::int64_t not_before = queue.back()->fetch_at - lap(*queue.back()) - periods_;
    for (std::int64_t i = 0; i < count; ++i) {
      PlannedGap& gap = *queue[i];
      queued_bytes += gap.bytes;
      for (; oldest < i - 1 && queued_bytes - earlier(oldest)->bytes > window_bytes; ++oldest) {
        queued_bytes -= earlier(oldest)->bytes;
      }
      const std::int64_t window_start =
          earlier(oldest)->to % periods_ - (oldest < 0 ? periods_ : 0);
      const std::int64_t wish = std::max(
          gap.drop_at,
          std::max(i == 0 && gap_is_new_ ? window_start : not_before, window_start) + lap(gap));
      const std::int64_t fetch_at = room_.reach_back(wish, gap.fetch_at, gap.bytes);
      if (fetch_at < gap.fetch_at) {
        room_.take(fetch_at, gap.fetch_at, gap.bytes);
        gap.fetch_at = fetch_at;
      }
      not_before = gap.fetch_at - lap(gap);
    }
    gap_is_new_ = false;
  }

  /// Keeps every gap whose remaining absence fits in what is left.
  void close_gaps() {
    for (const std::int64_t i : best_first()) {
      PlannedGap& gap = gaps_[i];
      if (room_.reach_forward(gap.drop_at, gap.fetch_at, gap.bytes) < gap.fetch_at) continue;
      room_.take(gap.drop_at, gap.fetch_at, gap.bytes);
      gap.kept = true;
    }
  }

  /// A kept tensor can be missing after a departure. It is then fetched along with its neighbours.
  void time_kept_gaps() {
    std::int64_t start = 0;
    for (PlannedGap& gap : gaps_) {
      if (gap.dies) continue;
      if (gap.kept) {
        gap.fetch_at = std::clamp(start + lap(gap), gap.from, gap.to);
      } else {
        start = gap.fetch_at - lap(gap);
      }
    }
  }

 private:
  /// What to subtract from a gap's periods to count from the iteration of the use that ends it.
  [[nodiscard]] std::int64_t lap(const PlannedGap& gap) const {
    return gap.to / periods_ * periods_;
  }

  /// The gaps not yet kept, by traffic saved for each byte and period of room.
  [[nodiscard]] std::vector<std::int64_t> best_first() const {
    std::vector<std::pair<double, std::int64_t>> ranked;
    for (std::int64_t i = 0; i < std::ssize(gaps_); ++i) {
      const PlannedGap& gap = gaps_[i];
      if (gap.kept) continue;
      const double copies = (gap.written ? 1 : 0) + (gap.dies ? 0 : 1);
      const double saved = copies * (1 + kCopyOverheadBytes / static_cast<double>(gap.bytes + 1));
      const double worth = saved / (static_cast<double>(gap.to - gap.from) + 1e-9);
      // Gaps of about equal worth are taken evenly from all over the iteration, so that the copies
      // which remain are spread over the compute.
      const double spread = std::fmod(static_cast<double>(i) * 0.6180339887498949, 1.0);
      ranked.emplace_back(spread - std::round(8 * std::log2(worth + 1e-30)), i);
    }
    std::sort(ranked.begin(), ranked.end());
    std::vector<std::int64_t> order;
    order.reserve(ranked.size());
    for (const auto& entry : ranked) order.push_back(entry.second);
    return order;
  }

  std::vector<PlannedGap>& gaps_;
  std::int64_t periods_;
  RoomCurve room_;
  bool gap_is_new_ = true;
};

/// The room set aside for copies in flight each way: two large groups, if that is a small part of
/// both the room and the overflow. None if even a middling group would not fit in it.
std::int64_t window_bytes(const Trace& trace, const Schedule& schedule,
                          const std::vector<std::int64_t>& free, std::int64_t overflow) {
  std::vector<std::int64_t> groups(schedule.period_count);
  for (std::size_t i = 0; i < trace.uses.size(); ++i) {
    groups[schedule.period_of[i]] += trace.tensors[trace.uses[i].id].bytes;
  }
  std::sort(groups.begin(), groups.end());
  std::vector<std::int64_t> below(groups.size());
  std::partial_sum(groups.begin(), groups.end(), below.begin());
  const auto median =
      std::lower_bound(below.begin(), below.end(), below.back() / 2) - below.begin();
  const std::int64_t room = *std::max_element(free.begin(), free.end());
  return std::max<std::int64_t>(0, std::min({2 * groups[median], room / 4, overflow}));
}

}  // namespace

Schedule make_schedule(const Trace& trace, const PlacementLimits& limits) {
  Schedule schedule;
  for (const TensorUse& use : trace.uses) {
    schedule.period_of.push_back(schedule.period_count);
    if (use.adjusts) ++schedule.period_count;
  }
  find_gaps(trace, schedule);
  const std::vector<std::int64_t> free = free_bytes(trace, schedule, limits);
  const std::int64_t overflow = overflow_bytes(schedule, free);
  if (overflow == 0) {
    schedule.gaps.clear();
    return schedule;
  }
  const std::int64_t window = window_bytes(trace, schedule, free, overflow);
  Scheduler scheduler(schedule, free);
  scheduler.keep(window + window / 2);
  scheduler.delay_drops(window / 2, window / 2);
  scheduler.advance_fetches(window);
  scheduler.close_gaps();
  scheduler.advance_fetches(kNever);
  scheduler.time_kept_gaps();
  return schedule;
}

}  // namespace twinmem::detail
