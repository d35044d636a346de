// More headroom hides more of the copies behind compute, but makes more of them, and no ranking of
// the gaps is best for all models. So several plans are timed, and the best is taken.
#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <utility>

#include <twinmem/placement/detail/schedule/lower_bound.h>
#include <twinmem/placement/detail/schedule/plan_maker.h>
#include <twinmem/placement/detail/schedule/postponing.h>
#include <twinmem/placement/detail/schedule/schedule.h>
#include <twinmem/placement/detail/schedule/trace_parts.h>

namespace twinmem::detail {
namespace {

/// The ranking that gives the best plan most often is tried first.
constexpr std::array<Ranking, 3> kRankings = {{{32, 0.25, false}, {32, 0, false}, {6, 0.25, true}}};
constexpr double kWriteBackShare = 0.5;
/// Rates are mostly measured one way at a time. With both ways busy, each gets about this share.
constexpr double kDuplexShare = 0.88;
/// Even a hidden copy costs memory bandwidth and a launch.
constexpr double kHiddenCopyShare = 0.01;
constexpr double kLaunchSeconds = 2e-6;
/// A plan is lean if it moves at most this many times the lower bound, or no more than any other.
/// One that is not must be faster by the share below, and its excess must be a small part of the
/// room.
constexpr double kLeanOverBound = 1.15;
constexpr double kGainForExcess = 0.1;
constexpr double kMostExcessOfRoom = 0.25;
/// The search ends when it has planned this many gaps in all.
constexpr std::int64_t kSearchGaps = 250'000;
constexpr int kMostDoublings = 8;
constexpr int kBisections = 3;
constexpr std::uint32_t kMostShuffles = 64;

Pace pace_of(const Trace& trace, const Gaps& gaps) {
  Pace pace{.seconds = std::vector<double>(gaps.period_count),
            .h2d = Link(trace.h2d_bytes_per_second, trace.d2h_bytes_per_second),
            .d2h = Link(trace.d2h_bytes_per_second, trace.h2d_bytes_per_second)};
  // Until times are known, a period is taken to last as long as a fetch of all its tensors.
  for (std::size_t i = 0; i < trace.uses.size(); ++i) {
    pace.seconds[gaps.period_of[i]] += trace.period_seconds.empty()
                                           ? pace.h2d.seconds_for(gaps.gaps[i].bytes)
                                           : trace.period_seconds[i];
  }
  pace.h2d.bytes_per_second *= kDuplexShare;
  pace.d2h.bytes_per_second *= kDuplexShare;
  return pace;
}

bool stalls(double step_seconds, const Pace& pace) {
  return step_seconds > std::accumulate(pace.seconds.begin(), pace.seconds.end(), 0.0) * (1 + 1e-9);
}

class Search {
 public:
  Search(const PlanMaker& maker, const Pace& pace, std::int64_t tries, std::int64_t bound_bytes,
         std::int64_t room_bytes)
      : maker_(maker),
        pace_(pace),
        tries_(tries),
        bound_bytes_(bound_bytes),
        room_bytes_(room_bytes) {}

  Plan run() {
    for (const Ranking& ranking : kRankings) {
      if (spent() || (!outcomes_.empty() && perfect(best()))) break;
      orders_.push_back(maker_.order(ranking));
      vary_headroom(orders_.size() - 1);
    }
    // Where tensors are large beside the room, it matters which of them happen to fit together.
    for (std::uint32_t seed = 1; seed <= kMostShuffles && !spent() && !near_bound(least_bytes_);
         ++seed) {
      Ranking ranking = kRankings.at(seed % kRankings.size());
      ranking.shuffle_seed = seed;
      orders_.push_back(maker_.order(ranking));
      attempt({orders_.size() - 1, 0});
    }
    if (Recipe recipe = best().recipe; !perfect(best()) && !spent()) {
      recipe.write_back_share = 0;
      attempt(recipe);
    }
    return follow(best().recipe);
  }

 private:
  struct Recipe {
    std::size_t ranking = 0;
    std::int64_t headroom_bytes = 0;
    double write_back_share = kWriteBackShare;
  };
  struct Outcome {
    Recipe recipe;
    double seconds = 0;
    std::int64_t moved_bytes = 0;
    std::int64_t copies = 0;
  };

  [[nodiscard]] Plan follow(const Recipe& recipe) const {
    return maker_.plan(orders_[recipe.ranking], recipe.headroom_bytes, recipe.write_back_share);
  }

  Outcome attempt(const Recipe& recipe) {
    const Plan plan = follow(recipe);
    least_bytes_ = std::min(least_bytes_, plan.moved_bytes);
    return outcomes_.emplace_back(Outcome{recipe, plan.seconds, plan.moved_bytes, plan.copies});
  }

  /// Doubles the headroom until nothing stalls or the traffic is far too much, then looks for the
  /// most headroom that is lean.
  void vary_headroom(std::size_t ranking) {
    Outcome last = attempt({ranking, 0});
    std::int64_t lean = 0;
    std::int64_t lavish = 0;
    std::int64_t headroom = std::max<std::int64_t>(maker_.typical_group_bytes() / 2, 1);
    for (int i = 0; i < kMostDoublings && !spent() && stalls(last.seconds, pace_) && allowed(last);
         ++i, headroom *= 2) {
      last = attempt({ranking, headroom});
      if (lavish == 0) (excess_bytes(last) > 0 ? lavish : lean) = headroom;
      if (headroom >= room_bytes_) break;
    }
    for (int i = 0; i < kBisections && !spent() && lavish - lean > 1; ++i) {
      const std::int64_t middle = std::midpoint(lean, lavish);
      (excess_bytes(attempt({ranking, middle})) > 0 ? lavish : lean) = middle;
    }
  }

  [[nodiscard]] bool spent() const { return std::ssize(outcomes_) >= tries_; }
  [[nodiscard]] double excess_bytes(const Outcome& outcome) const {
    return static_cast<double>(outcome.moved_bytes) -
           std::max(static_cast<double>(least_bytes_),
                    kLeanOverBound * static_cast<double>(bound_bytes_));
  }
  [[nodiscard]] bool allowed(const Outcome& outcome) const {
    return excess_bytes(outcome) <= kMostExcessOfRoom * static_cast<double>(room_bytes_);
  }
  [[nodiscard]] bool near_bound(std::int64_t bytes) const {
    return static_cast<double>(bytes) <= kLeanOverBound * static_cast<double>(bound_bytes_);
  }
  [[nodiscard]] bool perfect(const Outcome& outcome) const {
    return !stalls(outcome.seconds, pace_) && near_bound(outcome.moved_bytes);
  }

  [[nodiscard]] double cost(const Outcome& outcome) const {
    if (!allowed(outcome)) return std::numeric_limits<double>::infinity();
    return outcome.seconds * (excess_bytes(outcome) > 0 ? 1 + kGainForExcess : 1) +
           kHiddenCopyShare * pace_.h2d.seconds_for(outcome.moved_bytes) +
           kLaunchSeconds * static_cast<double>(outcome.copies);
  }

  [[nodiscard]] const Outcome& best() const {
    return *std::min_element(outcomes_.begin(), outcomes_.end(),
                             [&](const Outcome& a, const Outcome& b) { return cost(a) < cost(b); });
  }

  const PlanMaker& maker_;
  const Pace& pace_;
  std::int64_t tries_;
  std::int64_t bound_bytes_;
  std::int64_t room_bytes_;
  std::vector<PlanMaker::Order> orders_;
  std::vector<Outcome> outcomes_;
  std::int64_t least_bytes_ = kNever;
};

/// A kept tensor can be missing after a departure from the trace. It is then fetched a period
/// ahead.
GapPlan staying(const Gap& gap) {
  return {gap.to, std::max(gap.from, gap.to - 1)};
}

Schedule within_room(const Trace& trace, const Gaps& gaps,
                     const std::vector<std::int64_t>& room_bytes, Effort effort) {
  const std::int32_t periods = gaps.period_count;
  SpanSum all(periods);
  for (const Gap& gap : gaps.gaps) all.add(gap.from, gap.to, gap.bytes);
  const std::vector<std::int64_t> held = std::move(all).totals();
  std::vector<std::int64_t> free(periods);
  Schedule schedule{.model_bytes = held};
  std::int64_t overflow = 0;
  for (std::int32_t period = 0; period < periods; ++period) {
    free[period] = std::max<std::int64_t>(room_bytes[period] - gaps.pinned_bytes[period], 0);
    schedule.model_bytes[period] += gaps.pinned_bytes[period];
    overflow = std::max(overflow, held[period] - free[period]);
  }
  if (overflow == 0) return schedule;

  const Pace pace = pace_of(trace, gaps);
  const PlanMaker maker(gaps, free, held, pace);
  const std::int64_t tries = effort == Effort::Quick ? 0 : kSearchGaps / std::ssize(gaps.gaps);
  Plan plan = tries < 3
                  ? maker.plan(maker.order(kRankings.front()),
                               std::min(maker.typical_group_bytes(), overflow / 8), kWriteBackShare)
                  : Search(maker, pace, tries, least_move_volume(gaps, free),
                           *std::max_element(room_bytes.begin(), room_bytes.end()))
                        .run();
  // `add_margins` starts fetches earlier than the link needs, so the busy periods are found first.
  const std::vector<std::int64_t> fetches = count_fetches(plan.absences, periods);
  add_margins(plan.absences, plan.room_bytes);
  if (!trace.period_seconds.empty() && stalls(plan.seconds, pace)) {
    postpone_write_backs(plan.absences, fetches, pace);
  }

  const std::vector<std::int64_t> spare = spare_bytes(plan.absences, plan.room_bytes);
  for (std::int32_t period = 0; period < periods; ++period) {
    schedule.model_bytes[period] = gaps.pinned_bytes[period] + free[period] - spare[period];
  }
  schedule.plans.reserve(gaps.gaps.size());
  for (const Gap& gap : gaps.gaps) schedule.plans.push_back(staying(gap));
  for (const Absence& absence : plan.absences) {
    if (absence.drop_at < absence.fetch_at)
      schedule.plans[absence.gap] = {absence.drop_at, absence.fetch_at, absence.write_at};
  }
  return schedule;
}

}  // namespace

Schedule make_schedule(const Trace& trace, const Gaps& gaps,
                       const std::vector<std::int64_t>& room_bytes, Effort effort,
                       std::int64_t model_data_bytes) {
  if (model_data_bytes >= std::ranges::max(room_bytes)) {
    return within_room(trace, gaps, room_bytes, effort);
  }
  const Trace model_data = model_data_of(trace);
  std::vector<std::int64_t> room = existing_bytes(model_data);
  if (model_data_bytes >= std::ranges::max(room))
    return within_room(trace, gaps, room_bytes, effort);

  // Both limits bind. The activations get what the model data may not take, and the model data
  // gets what they then leave.
  for (std::size_t period = 0; period < room.size(); ++period) {
    room[period] = room_bytes[period] - std::min(room[period], model_data_bytes);
  }
  const Trace activations = activations_of(trace);
  const Schedule first = within_room(activations, Gaps(activations), room, effort);
  for (std::size_t period = 0; period < room.size(); ++period) {
    room[period] = std::min(room_bytes[period] - first.model_bytes[period], model_data_bytes);
  }
  Schedule schedule = within_room(model_data, Gaps(model_data), room, effort);
  std::ranges::transform(schedule.model_bytes, first.model_bytes, schedule.model_bytes.begin(),
                         std::plus<>());
  if (first.plans.empty()) return schedule;
  if (schedule.plans.empty())
    std::ranges::transform(gaps.gaps, std::back_inserter(schedule.plans), staying);
  for (std::size_t i = 0; i < gaps.gaps.size(); ++i) {
    if (activations.tensors[gaps.gaps[i].id].bytes > 0) schedule.plans[i] = first.plans[i];
  }
  return schedule;
}

}  // namespace twinmem::detail
