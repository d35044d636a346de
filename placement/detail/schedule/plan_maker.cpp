#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <span>
#include <utility>

#include <twinmem/placement/detail/schedule/plan_maker.h>
#include <twinmem/placement/detail/schedule/room_curve.h>

namespace twinmem::detail {
namespace {

/// A tensor below this part of a typical group is ranked as a large one: its copy costs a launch
/// and frees next to nothing.
constexpr std::int64_t kCrumbDivisor = 128;
constexpr int kSpreadBits = 10;
constexpr int kRankBits = 12;

/// Sorts indices by a digit of theirs, in linear time. Ties keep their order.
template <typename Digit>
void sort_by(std::span<std::uint32_t> indices, int bits, Digit digit) {
  std::vector<std::uint32_t> first((1 << bits) + 1);
  for (const std::uint32_t i : indices) ++first[digit(i) + 1];
  std::partial_sum(first.begin(), first.end(), first.begin());
  for (const std::uint32_t i : std::vector(indices.begin(), indices.end()))
    indices[first[digit(i)]++] = i;
}

/// Gaps of equal rank are taken evenly from all over the iteration, by the golden ratio, so that
/// the copies which remain are spread over the compute. A very long trace is spread block by block,
/// which keeps the planning within the processor's cache.
PlanMaker::Order by_rank(const std::vector<std::uint16_t>& ranks) {
  constexpr std::size_t kBlockGaps = 1 << 15;
  PlanMaker::Order order(ranks.size());
  std::iota(order.begin(), order.end(), 0);
  for (std::size_t start = 0; start < order.size(); start += kBlockGaps) {
    sort_by(std::span(order).subspan(start, std::min(kBlockGaps, order.size() - start)),
            kSpreadBits, [](std::uint32_t i) { return (i * 0x9e3779b9U) >> (32 - kSpreadBits); });
  }
  sort_by(order, kRankBits, [&](std::uint32_t i) { return ranks[i]; });
  return order;
}

std::int64_t median_by_bytes(std::vector<std::int64_t> sizes) {
  std::int64_t below = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0}) / 2;
  auto first = sizes.begin();
  for (auto last = sizes.end(); last - first > 1;) {
    const auto middle = first + (last - first) / 2;
    std::nth_element(first, middle, last);
    const std::int64_t smaller = std::accumulate(first, middle, std::int64_t{0});
    if (smaller > below) {
      last = middle;
    } else {
      below -= smaller;
      first = middle;
    }
  }
  return *first;
}

}  // namespace

PlanMaker::PlanMaker(const Gaps& gaps, const std::vector<std::int64_t>& free_bytes,
                     const std::vector<std::int64_t>& held_bytes, const Pace& pace)
    : gaps_(gaps.gaps),
      periods_(gaps.period_count),
      free_(free_bytes),
      held_(held_bytes),
      pace_(pace) {
  std::vector<std::int64_t> groups(periods_);
  for (std::size_t i = 0; i < gaps_.size(); ++i) groups[gaps.period_of[i]] += gaps_[i].bytes;
  typical_group_bytes_ = median_by_bytes(std::move(groups));
}

template <typename Visit>
void PlanMaker::each_until_next_write(std::int32_t first, Visit visit) const {
  do {
    visit(first);
    first = gaps_[first].next;
  } while (!gaps_[first].written);
}

std::vector<std::int32_t> PlanMaker::count_overflows(std::int64_t headroom_bytes) const {
  std::vector<std::int32_t> before(2 * periods_ + 1);
  for (std::int32_t period = 0; period < periods_; ++period) {
    const bool overflows =
        held_[period] > std::max<std::int64_t>(free_[period] - headroom_bytes, 0);
    before[period + 1] = before[period] + (overflows ? 1 : 0);
  }
  for (std::int32_t period = 1; period <= periods_; ++period)
    before[periods_ + period] = before[periods_] + before[period];
  return before;
}

PlanMaker::Order PlanMaker::order(const Ranking& ranking) const {
  // Memory has a cost only in the periods that overflow. The other periods only break ties.
  const std::vector<std::int32_t> before = count_overflows(0);
  const auto length = [&](std::int32_t i) {
    const Gap& gap = gaps_[i];
    return before[gap.to] - before[gap.from] + 1e-3 * (gap.to - gap.from + 1);
  };
  std::vector<double> write_back_worth(gaps_.size());
  for (std::int32_t first = 0; first < std::ssize(gaps_); ++first) {
    if (!gaps_[first].written) continue;
    double together = 0;
    each_until_next_write(first, [&](std::int32_t i) { together += length(i); });
    each_until_next_write(first, [&](std::int32_t i) {
      write_back_worth[i] = 1 / (ranking.whole_write_back ? length(i) : together);
    });
  }
  std::vector<std::uint16_t> ranks(gaps_.size());
  std::minstd_rand random(ranking.shuffle_seed);
  for (std::int32_t i = 0; i < std::ssize(gaps_); ++i) {
    const Gap& gap = gaps_[i];
    const bool crumb = gap.bytes < typical_group_bytes_ / kCrumbDivisor;
    const float size =
        std::log2(static_cast<float>(crumb ? 2 * typical_group_bytes_ : gap.bytes + 1));
    const float worth =
        std::log2(static_cast<float>(write_back_worth[i] + (gap.dies ? 1e-12 : 1 / length(i))));
    const double noise =
        ranking.shuffle_seed == 0 ? 0 : static_cast<double>(random() % 1024) / 1024;
    const double rank = ranking.steps_per_doubling *
                        (40 - worth - ranking.size_exponent * size - (crumb ? 1 : 0) + noise);
    ranks[i] = static_cast<std::uint16_t>(std::clamp(rank, 0.0, (1 << kRankBits) - 1.0));
  }
  return by_rank(ranks);
}

std::vector<bool> PlanMaker::keep(const Order& order, std::int64_t headroom_bytes) const {
  // A gap can fail to fit only in the periods that overflow, so only those are checked.
  const std::vector<std::int32_t> before = count_overflows(headroom_bytes);
  std::vector<std::int64_t> free;
  for (std::int32_t period = 0; period < periods_; ++period) {
    if (before[period + 1] > before[period])
      free.push_back(std::max<std::int64_t>(free_[period] - headroom_bytes, 0));
  }
  RoomCurve room(free);
  std::vector<bool> kept(gaps_.size());
  for (const std::uint32_t i : order)
    kept[i] = room.take(before[gaps_[i].from], before[gaps_[i].to], gaps_[i].bytes);
  return kept;
}

bool PlanMaker::keep_more(const Order& order, const Plan& plan, std::vector<bool>& kept) const {
  RoomCurve room(spare_bytes(plan.absences, plan.room_bytes));
  std::vector<const Absence*> absence_of(gaps_.size());
  for (const Absence& absence : plan.absences) absence_of[absence.gap] = &absence;
  bool any = false;
  for (const std::uint32_t i : order) {
    if (kept[i]) continue;
    kept[i] = room.take(absence_of[i]->drop_at, absence_of[i]->fetch_at, absence_of[i]->bytes);
    any = any || kept[i];
  }
  return any;
}

Plan PlanMaker::timed(const std::vector<bool>& kept, double write_back_share) const {
  std::vector<bool> dirty(gaps_.size());
  for (std::int32_t first = 0; first < std::ssize(gaps_); ++first) {
    if (!gaps_[first].written) continue;
    bool unsaved = true;
    each_until_next_write(
        first, [&](std::int32_t i) { dirty[i] = !kept[i] && std::exchange(unsaved, false); });
  }
  Plan plan;
  plan.absences.reserve(std::count(kept.begin(), kept.end(), false));
  SpanSum away(periods_);
  for (std::int32_t i = 0; i < std::ssize(gaps_); ++i) {
    if (kept[i]) continue;
    const Gap& gap = gaps_[i];
    plan.absences.push_back({.bytes = gap.bytes,
                             .gap = i,
                             .from = gap.from,
                             .to = gap.to,
                             .write_at = gap.from,
                             .dirty = dirty[i],
                             .dies = gap.dies});
    const int copies = (dirty[i] ? 1 : 0) + (gap.dies ? 0 : 1);
    plan.copies += copies;
    plan.moved_bytes += copies * gap.bytes;
    away.add(gap.from, gap.to, gap.bytes);
  }
  plan.room_bytes = std::move(away).totals();
  for (std::int32_t period = 0; period < periods_; ++period)
    plan.room_bytes[period] += free_[period] - held_[period];
  plan.seconds = time_absences(plan.absences, plan.room_bytes, pace_, write_back_share);
  return plan;
}

Plan PlanMaker::plan(const Order& order, std::int64_t headroom_bytes,
                     double write_back_share) const {
  std::vector<bool> kept = keep(order, headroom_bytes);
  Plan plan = timed(kept, write_back_share);
  if (headroom_bytes > 0 && keep_more(order, plan, kept)) plan = timed(kept, write_back_share);
  return plan;
}

}  // namespace twinmem::detail
