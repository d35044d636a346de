#include <algorithm>
#include <utility>

#include <twinmem/placement/detail/schedule.h>
#include <twinmem/placement/policies.h>

namespace twinmem::policies {

using detail::PlannedGap;

/// Carries a schedule out period by period, and catches up with it after a departure.
class Auto::Follower {
 public:
  /// Works out what is due at this adjustment, and returns the budget that brings it about.
  std::int64_t advance(const PlacementContext& context) {
    due_ = {};
    drops_.clear();
    change_bytes_ = 0;
    if (!context.on_trace || context.compute_index < 0) return context.room_bytes;
    if (context.trace != trace_ || context.limits != limits_) plan(context);
    const std::int64_t period = schedule_.period_of[context.compute_index];
    if (period_ != period) {
      if (period_ >= 0 && (period_ + 1) % schedule_.period_count == period) {
        take_turn(*context.tensors, period);
      } else {
        catch_up(context, period);
      }
      period_ = period;
    }
    if (drops_.empty()) return context.room_bytes;
    return std::min(context.room_bytes, context.model_bytes + context.demand_bytes + change_bytes_);
  }

  Prefetch take_due() { return std::exchange(due_, {}); }

  std::vector<TensorId> victims(const EvictionRequest& request) {
    std::vector<TensorId> victims;
    std::int64_t missing = request.needed_bytes;
    for (const TensorId id : std::exchange(drops_, {})) {
      const Candidate tensor = request.tensors->tensor(id);
      if (!tensor.on_device || tensor.pinned) continue;
      victims.push_back(id);
      missing -= tensor.bytes;
    }
    if (missing <= 0) return victims;
    std::vector<TensorId> planned = victims;
    std::sort(planned.begin(), planned.end());
    // With no trace, the oldest goes: backward needs the tensors of forward in reverse.
    const Order order = request.warmup ? Order::LeastRecentlyUsed : Order::FurthestNextUse;
    for (const Candidate& candidate : request.candidates.by(order)) {
      if (std::binary_search(planned.begin(), planned.end(), candidate.id)) continue;
      victims.push_back(candidate.id);
      missing -= candidate.bytes;
      if (missing <= 0) break;
    }
    return victims;
  }

 private:
  enum class Move : std::uint8_t { WriteBack, Drop, Fetch };
  struct Action {
    TensorId id;
    Move move;
  };

  /// Calls `visit(period, action)` for every action of the schedule, fetches in order of use.
  template <typename Visit>
  void each_action(Visit visit) const {
    const std::int64_t count = schedule_.period_count;
    for (const bool for_next_iteration : {false, true}) {
      for (const PlannedGap& gap : schedule_.gaps) {
        const bool ahead = gap.fetch_at / count < gap.to / count;
        if (gap.dies || gap.fetch_at == gap.to || ahead != for_next_iteration) continue;
        visit(gap.fetch_at % count, Action{gap.id, Move::Fetch});
      }
    }
    for (const PlannedGap& gap : schedule_.gaps) {
      if (gap.kept) continue;
      if (gap.drop_at > gap.from) visit(gap.from % count, Action{gap.id, Move::WriteBack});
      visit(gap.drop_at % count, Action{gap.id, Move::Drop});
    }
  }

  void plan(const PlacementContext& context) {
    schedule_ = detail::make_schedule(*context.trace, context.limits);
    trace_ = context.trace;
    limits_ = context.limits;
    period_ = -1;
    first_action_.assign(schedule_.period_count + 1, 0);
    each_action([&](std::int64_t period, Action /*action*/) { ++first_action_[period + 1]; });
    for (std::size_t i = 1; i < first_action_.size(); ++i) first_action_[i] += first_action_[i - 1];
    actions_.resize(first_action_.back());
    std::vector<std::int64_t> next = first_action_;
    each_action([&](std::int64_t period, Action action) { actions_[next[period]++] = action; });
  }

  void order(const Candidate& tensor, Move move) {
    if (tensor.pinned || tensor.bytes == 0 || tensor.on_device == (move == Move::Fetch)) return;
    if (move == Move::WriteBack) {
      due_.write_back.push_back(tensor.id);
    } else if (move == Move::Fetch) {
      due_.fetch.push_back(tensor.id);
      change_bytes_ += tensor.bytes;
    } else {
      drops_.push_back(tensor.id);
      change_bytes_ -= tensor.bytes;
    }
  }

  void take_turn(const TensorTable& tensors, std::int64_t period) {
    for (std::int64_t i = first_action_[period]; i < first_action_[period + 1]; ++i) {
      order(tensors.tensor(actions_[i].id), actions_[i].move);
    }
  }

  /// Orders whatever puts each tensor where the schedule has it in `period`.
  void catch_up(const PlacementContext& context, std::int64_t period) {
    const std::int64_t count = std::ssize(schedule_.gaps);
    for (std::int64_t ahead = 1; ahead <= count; ++ahead) {
      const PlannedGap& gap = schedule_.gaps[(context.compute_index + ahead) % count];
      const std::int64_t now = period < gap.from ? period + schedule_.period_count : period;
      if (now >= gap.to) continue;
      const Candidate tensor = context.tensors->tensor(gap.id);
      if (now >= gap.fetch_at) {
        order(tensor, Move::Fetch);
      } else if (!gap.kept) {
        order(tensor, now >= gap.drop_at ? Move::Drop : Move::WriteBack);
      }
    }
  }

  std::shared_ptr<const Trace> trace_;
  PlacementLimits limits_;
  detail::Schedule schedule_;
  /// All actions by period, and where each period's share starts.
  std::vector<Action> actions_;
  std::vector<std::int64_t> first_action_;
  std::int64_t period_ = -1;

  Prefetch due_;
  std::vector<TensorId> drops_;
  std::int64_t change_bytes_ = 0;
};

Auto::Auto() : follower_(std::make_unique<Follower>()) {}

Auto::~Auto() = default;

std::int64_t Auto::budget_bytes(const PlacementContext& context) {
  return follower_->advance(context);
}

Prefetch Auto::prefetch(const PlacementContext& /*context*/) {
  return follower_->take_due();
}

std::vector<TensorId> Auto::evict(const EvictionRequest& request) {
  return follower_->victims(request);
}

}  // namespace twinmem::policies
