#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include <twinmem/placement/detail/schedule/joining.h>
#include <twinmem/placement/detail/schedule/replanning.h>
#include <twinmem/placement/policies.h>

namespace twinmem::policies {
namespace {

using detail::MoveKind;
using detail::PlannedMove;
using detail::Timetable;

/// A manager moves among a few traces and their size classes, and each keeps its plan.
constexpr std::size_t kMostPlans = 16;
/// More unsettled tensors than this would slow every join. They come back at their next use.
constexpr std::size_t kMostCarriedOver = 512;

}  // namespace

/// Carries the timetable of one trace out period by period, and joins it again after a departure.
class Auto::Follower {
 public:
  explicit Follower(bool first) : replanning_(first) {}

  [[nodiscard]] bool can_follow(const PlacementContext& context) const {
    return !trace_ || trace_ == context.trace ||
           (size_class_ == context.size_class && trace_->uses == context.trace->uses);
  }
  /// Another plan has been in use, so any tensor may be out of place.
  void lose_place() { period_ = -1; }

  /// Works out what is due at this adjustment, and returns the budget that brings it about.
  std::int64_t advance(const PlacementContext& context) {
    due_.fetch.clear();
    due_.write_back.clear();
    drops_.clear();
    change_bytes_ = 0;
    if (!context.on_trace || context.compute_index < 0) {
      write_back_unplanned(context);
      if (std::exchange(lost_, true) || context.trace != trace_ || period_ < 0) {
        return context.room_bytes;
      }
      // The use may stand for the next one of the trace, as one expert does for another.
      if (const Timetable* timetable = replanning_.timetable()) {
        for (const PlannedMove move : timetable->moves_in(timetable->after(period_))) {
          order(context, move);
        }
      }
      return budget_bytes(context);
    }
    lost_ = false;
    spilling_ = false;
    if (trace_ != context.trace) trace_ = context.trace;
    size_class_ = context.size_class;
    if (replanning_.update(context)) lose_place();
    const Timetable* timetable = replanning_.timetable();
    if (timetable == nullptr) return context.room_bytes;
    const std::int32_t period = timetable->gaps->period_of[context.compute_index];
    if (period_ >= 0 && timetable->after(period_) == period) {
      step(context, timetable->moves_in(period));
    } else if (period_ != period) {
      join(context, *timetable, period);
    }
    period_ = period;
    return budget_bytes(context);
  }

  [[nodiscard]] const Prefetch& due() const { return due_; }

  std::vector<TensorId> victims(const EvictionRequest& request) {
    std::vector<TensorId> victims;
    victims.reserve(drops_.size());
    std::int64_t missing = request.needed_bytes;
    for (const TensorId id : drops_) {
      const Candidate tensor = request.tensors->tensor(id);
      if (!tensor.on_device || tensor.pinned) continue;
      victims.push_back(id);
      missing -= tensor.bytes;
    }
    drops_.clear();
    if (missing <= 0) return victims;
    std::vector<TensorId> planned = victims;
    std::sort(planned.begin(), planned.end());
    // With no trace, the oldest goes: backward needs the tensors of forward in reverse.
    const Order order = request.warmup ? Order::LeastRecentlyUsed : Order::FurthestNextUse;
    for (const Candidate& candidate : request.candidates.by(order)) {
      if (std::binary_search(planned.begin(), planned.end(), candidate.id)) continue;
      victims.push_back(candidate.id);
      if (candidate.kind == TensorKind::Activation) offered_activation_ = candidate.id;
      missing -= candidate.bytes;
      if (missing <= 0) break;
    }
    return victims;
  }

 private:
  [[nodiscard]] std::int64_t budget_bytes(const PlacementContext& context) const {
    if (drops_.empty()) return context.room_bytes;
    return std::min(context.room_bytes, context.model_bytes + context.demand_bytes + change_bytes_);
  }

  /// With no plan, once one activation had to leave, the later ones probably will too. Their copies
  /// start at once, so that compute need not wait when their room is needed.
  void write_back_unplanned(const PlacementContext& context) {
    // It is passed over if only the limit on model data was in the way.
    if (const auto offered = std::exchange(offered_activation_, std::nullopt)) {
      const Candidate tensor = context.tensors->tensor(*offered);
      spilling_ = spilling_ || (tensor.bytes > 0 && !tensor.on_device);
    }
    if (spilling_) due_.write_back.swap(latest_activations_);
    latest_activations_.clear();
    for (const TensorId id : context.demand) {
      if (context.tensors->tensor(id).kind == TensorKind::Activation)
        latest_activations_.push_back(id);
    }
  }

  void order(const PlacementContext& context, PlannedMove move) {
    const Candidate tensor = context.tensors->tensor(move.id);
    const bool fetch = move.kind == MoveKind::Fetch;
    if (tensor.pinned || tensor.bytes == 0 || tensor.on_device == fetch) return;
    if (move.kind == MoveKind::WriteBack) {
      due_.write_back.push_back(tensor.id);
    } else if (fetch) {
      due_.fetch.push_back(tensor.id);
      change_bytes_ += tensor.bytes;
    } else {
      drops_.push_back(tensor.id);
      change_bytes_ -= tensor.bytes;
    }
  }

  void step(const PlacementContext& context, std::span<const PlannedMove> moves) {
    for (const PlannedMove move : moves) order(context, move);
    ++periods_since_join_;
    const auto& late = joining_.late_fetches;
    for (; next_late_ < late.size() && late[next_late_].periods_ahead <= periods_since_join_;
         ++next_late_) {
      const TensorId id = late[next_late_].id;
      if (std::ranges::find(due_.fetch, id) == due_.fetch.end()) {
        order(context, {id, MoveKind::Fetch});
      }
    }
    if (next_late_ == late.size()) joining_.strays.clear();
  }

  /// The tensors that may be out of place in `period`. After a short skip, those are the ones with
  /// moves in it, and the ones that the last join has not settled yet.
  [[nodiscard]] std::vector<TensorId> unsettled(const Timetable& timetable,
                                                std::int32_t period) const {
    std::vector<TensorId> ids;
    const auto late = std::span(joining_.late_fetches).subspan(next_late_);
    if (joining_.strays.size() + late.size() <= kMostCarriedOver) {
      ids = joining_.strays;
      for (const auto& fetch : late) ids.push_back(fetch.id);
    }
    const std::size_t all = trace_->tensors.size();
    for (std::int32_t at = period_, skipped = 0; at >= 0 && ids.size() + skipped < all; ++skipped) {
      if (at == period) {
        std::sort(ids.begin(), ids.end());
        ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
        return ids;
      }
      at = timetable.after(at);
      for (const PlannedMove move : timetable.moves_in(at)) ids.push_back(move.id);
    }
    ids.resize(all);
    std::iota(ids.begin(), ids.end(), 0);
    return ids;
  }

  void join(const PlacementContext& context, const Timetable& timetable, std::int32_t period) {
    std::vector<Candidate> tensors;
    for (const TensorId id : unsettled(timetable, period)) {
      tensors.push_back(context.tensors->tensor(id));
    }
    joining_ = detail::join_plan(timetable, *trace_, period, std::move(tensors));
    next_late_ = 0;
    periods_since_join_ = 0;
    for (const PlannedMove move : joining_.moves) order(context, move);
  }

  std::shared_ptr<const Trace> trace_;
  std::int32_t size_class_ = 0;
  detail::Replanning replanning_;
  std::int32_t period_ = -1;
  bool lost_ = false;

  detail::Joining joining_;
  std::size_t next_late_ = 0;
  std::int64_t periods_since_join_ = 0;

  bool spilling_ = false;
  std::optional<TensorId> offered_activation_;
  std::vector<TensorId> latest_activations_;

  Prefetch due_;
  std::vector<TensorId> drops_;
  std::int64_t change_bytes_ = 0;
};

Auto::Auto() {
  followers_.push_back(std::make_unique<Follower>(true));
}

Auto::~Auto() = default;

void Auto::choose_follower(const PlacementContext& context) {
  auto found =
      std::ranges::find_if(followers_, [&](const auto& one) { return one->can_follow(context); });
  if (found == followers_.begin()) return;
  if (found == followers_.end()) {
    if (followers_.size() == kMostPlans) followers_.pop_back();
    found = followers_.insert(followers_.end(), std::make_unique<Follower>(false));
  }
  std::rotate(followers_.begin(), found, found + 1);
  followers_.front()->lose_place();
}

std::int64_t Auto::budget_bytes(const PlacementContext& context) {
  if (context.on_trace && context.compute_index >= 0) choose_follower(context);
  return followers_.front()->advance(context);
}

Prefetch Auto::prefetch(const PlacementContext& /*context*/) {
  return followers_.front()->due();
}

std::vector<TensorId> Auto::evict(const EvictionRequest& request) {
  return followers_.front()->victims(request);
}

}  // namespace twinmem::policies
