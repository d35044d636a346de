#include <algorithm>
#include <limits>

#include <twinmem/placement/detail/host_planner.h>

namespace twinmem::detail {
namespace {

using State = HostHolding::State;

/// An update works on a weight, its gradient and a few tensors of state.
constexpr std::size_t kMostInHostUse = 8;
/// Bounds the work at each adjustment.
constexpr std::int64_t kMostUsesAhead = 2048;

/// The price of giving up one byte and getting it back. A read from the disk costs 1.
double price_of(State state) {
  switch (state) {
    case State::Replica:
      return 0.05;
    case State::Arriving:
      return 0.25;
    case State::Written:
      return 1;
    case State::Writing:
      return 1.25;
    default:
      // It is only twice the traffic, but it also wears the drive, and its room comes later.
      return 4;
  }
}

}  // namespace

double HostPlanner::furthest_distance() const {
  const auto& trace = residency_.foresight().guide().trace();
  return static_cast<double>(1 + (trace ? 2 * std::ssize(trace->uses) : arrival_count_));
}

double HostPlanner::distance(TensorId id) const {
  if (residency_.entry(id).pins > 0 || std::ranges::count(in_host_use_, id) > 0) return 0.5;
  if (short_lived_.contains(id)) return 0.25;
  const ComputeList& guide = residency_.foresight().guide();
  if (!guide.trace()) {
    return static_cast<double>(1 + arrival_count_ -
                               (id < std::ssize(arrivals_) ? arrivals_[id] : 0));
  }
  const std::int64_t next = guide.next_use(id);
  return next == kNever ? furthest_distance() : static_cast<double>(next - guide.index());
}

std::pair<TensorId, std::int64_t> HostPlanner::gap_of(TensorId id) const {
  const ComputeList& guide = residency_.foresight().guide();
  const std::int64_t next = guide.trace() ? guide.next_use(id) : kNever;
  return {id, next == kNever ? next : next % std::ssize(guide.trace()->uses)};
}

void HostPlanner::note_arrival(TensorId id) {
  if (id >= std::ssize(arrivals_)) arrivals_.resize(id + 1);
  arrivals_[id] = ++arrival_count_;
}

void HostPlanner::note_host_use(TensorId id) {
  std::erase(in_host_use_, id);
  if (in_host_use_.size() == kMostInHostUse) in_host_use_.erase(in_host_use_.begin());
  in_host_use_.push_back(id);
}

std::span<const HostHolding> HostPlanner::choose_room(std::span<const HostHolding> holdings,
                                                      std::int64_t bytes,
                                                      const HostTerms& terms) const {
  const double least_distance = terms.later_than ? distance(*terms.later_than) : 0;
  // A byte that is given up is paid for once, and makes room until the tensor's next use.
  const auto cost_of = [&](const HostHolding& each) -> std::optional<double> {
    if (each.state == State::Free) return 0;
    if (each.state == State::Fixed || each.state > terms.dearest) return std::nullopt;
    const double room_for = each.state < State::Written ? furthest_distance() : distance(each.id);
    if (each.state >= State::Written && room_for <= least_distance) return std::nullopt;
    return static_cast<double>(each.bytes) * price_of(each.state) / room_for;
  };
  std::span<const HostHolding> best;
  double best_price = std::numeric_limits<double>::infinity();
  std::vector<double> cost_before(holdings.size() + 1);
  std::size_t first = 0;
  std::int64_t span_bytes = 0;
  for (std::size_t last = 0; last < holdings.size(); ++last) {
    const std::optional<double> cost = cost_of(holdings[last]);
    cost_before[last + 1] = cost_before[last] + cost.value_or(0);
    if (!cost || holdings[last].starts_region) {
      first = cost ? last : last + 1;
      span_bytes = 0;
    }
    if (!cost) continue;
    span_bytes += holdings[last].bytes;
    while (span_bytes - holdings[first].bytes >= bytes) span_bytes -= holdings[first++].bytes;
    // What the request leaves over serves the next one, so the price is by the byte.
    const double price =
        (cost_before[last + 1] - cost_before[first]) / static_cast<double>(span_bytes);
    if (span_bytes < bytes || price >= best_price) continue;
    best_price = price;
    best = holdings.subspan(first, last + 1 - first);
  }
  return best;
}

std::vector<TensorId> HostPlanner::upcoming(std::int64_t horizon_bytes) const {
  std::vector<TensorId> fetches = residency_.demand();
  std::int64_t bytes = 0;
  const ComputeList& guide = residency_.foresight().guide();
  if (!guide.on_trace()) return fetches;
  const std::vector<TensorUse>& uses = guide.trace()->uses;
  const std::int64_t end = guide.index() + 1 + std::min(kMostUsesAhead, std::ssize(uses));
  for (std::int64_t index = guide.index() + 1; index < end && bytes < horizon_bytes; ++index) {
    const TensorUse& use = uses[index % std::ssize(uses)];
    const Residency::Entry& entry = residency_.entry(use.id);
    // A tensor that the next use creates is going to be freed, not fetched.
    if (entry.present && !entry.on_device && entry.pins == 0 && use.access != Access::Create &&
        guide.next_use(use.id) == index) {
      fetches.push_back(use.id);
      bytes += entry.bytes;
    }
  }
  return fetches;
}

}  // namespace twinmem::detail
