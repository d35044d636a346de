#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include <twinmem/placement/detail/schedule/schedule.h>
#include <twinmem/placement/detail/schedule/trace_parts.h>
#include <twinmem/placement/policies.h>

namespace twinmem::policies {
namespace {

using detail::Effort;
using detail::Gap;
using detail::GapPlan;

/// A plan is made anew once some period has this much more room than it was made for.
constexpr std::int64_t kRoomGainDivisor = 32;
/// When the room has shrunk under a plan twice, the next plan leaves a part of it unused. This
/// halves with each time.
constexpr std::int64_t kFirstCautionDivisor = 512;
constexpr std::int64_t kLastCautionDivisor = 32;
/// A manager moves among a few traces, and each keeps its plan.
constexpr std::size_t kMostPlans = 6;

bool same_work(const Trace& a, const Trace& b) {
  return a.uses == b.uses && a.frees == b.frees && a.fixed_bytes == b.fixed_bytes &&
         std::equal(a.tensors.begin(), a.tensors.end(), b.tensors.begin(), b.tensors.end(),
                    [](const auto& one, const auto& other) { return one.bytes == other.bytes; });
}

bool same_pace(const Trace& a, const Trace& b) {
  return a.period_seconds == b.period_seconds && a.h2d_bytes_per_second == b.h2d_bytes_per_second &&
         a.d2h_bytes_per_second == b.d2h_bytes_per_second;
}

}  // namespace

/// Keeps a schedule up to date with the trace, carries it out period by period, and catches up with
/// it after a departure.
class Auto::Follower {
 public:
  /// Only the `first` trace is searched at once. Another may not come again.
  explicit Follower(bool first) : first_(first) {}

  [[nodiscard]] bool can_follow(const std::shared_ptr<const Trace>& trace) const {
    return !trace_ || trace_ == trace || trace_->uses == trace->uses;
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
      return context.room_bytes;
    }
    spilling_ = false;
    const bool comes_again = provisional_ && period_ > 0 && context.trace == trace_ &&
                             gaps_->period_of[context.compute_index] == 0;
    if (context.trace != trace_ || context.limits != limits_ || comes_again) review(context);
    if (schedule_.plans.empty()) return context.room_bytes;
    const std::int32_t period = gaps_->period_of[context.compute_index];
    if (period_ >= 0 && next(period_) == period) {
      for (std::int32_t i = first_action_[period]; i < first_action_[period + 1]; ++i) {
        order(context.tensors->tensor(actions_[i].id), actions_[i].move);
      }
    } else if (period_ != period) {
      catch_up(context, period);
    }
    period_ = period;
    if (drops_.empty()) return context.room_bytes;
    return std::min(context.room_bytes, context.model_bytes + context.demand_bytes + change_bytes_);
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
  enum class Move : std::uint8_t { WriteBack, Drop, Fetch };
  struct Action {
    TensorId id;
    Move move;
  };

  [[nodiscard]] std::int32_t next(std::int32_t period) const {
    return period + 1 == gaps_->period_count ? 0 : period + 1;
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

  /// Plans anew only for a change that matters: the trace is a new object whenever one of its
  /// measurements moves. Uses that have just replaced others get a quick plan until they come
  /// again.
  void review(const PlacementContext& context) {
    const std::shared_ptr<const Trace> old = std::exchange(trace_, context.trace);
    const bool new_work = !old || (old != trace_ && !same_work(*old, *trace_));
    const bool afresh = new_work || context.limits.capacity_bytes != limits_.capacity_bytes ||
                        context.limits.model_data_bytes != limits_.model_data_bytes;
    limits_ = context.limits;
    if (new_work) gaps_.emplace(*trace_);
    PlacementLimits on_all = limits_;
    if (detail::has_activations(*trace_)) on_all.model_data_bytes = kNever;
    std::vector<std::int64_t> room;
    for (std::size_t i = 0; i < trace_->uses.size(); ++i) {
      if (trace_->uses[i].adjusts) room.push_back(on_all.room_beside(trace_->non_model_bytes[i]));
    }
    if (afresh) {
      shrinkings_ = 0;
    } else if (shrunk(room)) {
      ++shrinkings_;
    } else if (schedule_.plans.empty() ||
               (!provisional_ && !grown(room) && same_pace(*old, *trace_))) {
      return;
    }

    room_ = room;
    if (shrinkings_ >= 2) {
      const std::int64_t divisor =
          std::max(kFirstCautionDivisor >> std::min(shrinkings_ - 2, 16), kLastCautionDivisor);
      for (std::int64_t& bytes : room) bytes -= bytes / divisor;
    }
    const bool quick = new_work && (old || !first_);
    schedule_ = detail::make_schedule(*trace_, *gaps_, room, quick ? Effort::Quick : Effort::Search,
                                      limits_.model_data_bytes);
    // A trace with no times is planned again anyway, when they arrive.
    provisional_ = quick && !trace_->period_seconds.empty() && !schedule_.plans.empty();
    list_actions();
    period_ = -1;
  }

  [[nodiscard]] bool shrunk(const std::vector<std::int64_t>& room) const {
    for (std::size_t period = 0; period < room.size(); ++period) {
      if (room[period] < std::min(room_[period], schedule_.model_bytes[period])) return true;
    }
    return false;
  }

  [[nodiscard]] bool grown(const std::vector<std::int64_t>& room) const {
    return !std::equal(
        room.begin(), room.end(), room_.begin(),
        [](std::int64_t now, std::int64_t then) { return now - then <= then / kRoomGainDivisor; });
  }

  /// Calls `visit(period, action)` for every action of the schedule, fetches in order of use.
  template <typename Visit>
  void each_action(Visit visit) const {
    const std::int32_t count = gaps_->period_count;
    const auto within = [count](std::int32_t period) {
      return period < count ? period : period - count;
    };
    for (const bool for_next_iteration : {false, true}) {
      for (std::size_t i = 0; i < schedule_.plans.size(); ++i) {
        const Gap& gap = gaps_->gaps[i];
        const std::int32_t at = schedule_.plans[i].fetch_at;
        if (gap.dies || at == gap.to || (at < count && gap.to >= count) != for_next_iteration)
          continue;
        visit(within(at), Action{gap.id, Move::Fetch});
      }
    }
    // Write-backs go in the order of their drops, so the postponed ones come first.
    std::vector<std::size_t> postponed;
    for (std::size_t i = 0; i < schedule_.plans.size(); ++i) {
      if (schedule_.plans[i].write_at > gaps_->gaps[i].from) postponed.push_back(i);
    }
    std::stable_sort(postponed.begin(), postponed.end(), [&](std::size_t a, std::size_t b) {
      return schedule_.plans[a].drop_at - schedule_.plans[a].write_at <
             schedule_.plans[b].drop_at - schedule_.plans[b].write_at;
    });
    for (const std::size_t i : postponed) {
      visit(within(schedule_.plans[i].write_at), Action{gaps_->gaps[i].id, Move::WriteBack});
    }
    for (const bool at_once : {true, false}) {
      for (std::size_t i = 0; i < schedule_.plans.size(); ++i) {
        const Gap& gap = gaps_->gaps[i];
        const GapPlan& plan = schedule_.plans[i];
        if (plan.kept() || (plan.drop_at == gap.from) != at_once) continue;
        if (!at_once && plan.write_at == gap.from) visit(gap.from, Action{gap.id, Move::WriteBack});
        visit(within(plan.drop_at), Action{gap.id, Move::Drop});
      }
    }
  }

  void list_actions() {
    first_action_.assign(gaps_->period_count + 1, 0);
    each_action([&](std::int32_t period, Action /*action*/) { ++first_action_[period + 1]; });
    std::partial_sum(first_action_.begin(), first_action_.end(), first_action_.begin());
    actions_.resize(first_action_.back());
    std::vector<std::int32_t> next = first_action_;
    each_action([&](std::int32_t period, Action action) { actions_[next[period]++] = action; });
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

  /// The tensors that may be out of place in `period`: after a short skip, those with actions in
  /// it.
  [[nodiscard]] std::vector<TensorId> unsettled(std::int32_t period) const {
    std::vector<TensorId> ids;
    const std::size_t all = trace_->tensors.size();
    for (std::int32_t at = period_, skipped = 0; at >= 0 && ids.size() + skipped < all; ++skipped) {
      if (at == period) {
        std::sort(ids.begin(), ids.end());
        ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
        return ids;
      }
      at = next(at);
      for (std::int32_t i = first_action_[at]; i < first_action_[at + 1]; ++i)
        ids.push_back(actions_[i].id);
    }
    ids.resize(all);
    std::iota(ids.begin(), ids.end(), 0);
    return ids;
  }

  /// Orders whatever puts each tensor where the schedule has it in `period`.
  void catch_up(const PlacementContext& context, std::int32_t period) {
    std::vector<Candidate> tensors;
    for (const TensorId id : unsettled(period)) {
      const Candidate tensor = context.tensors->tensor(id);
      if (tensor.next_use != kNever) tensors.push_back(tensor);
    }
    std::sort(tensors.begin(), tensors.end(),
              [](const auto& a, const auto& b) { return a.next_use < b.next_use; });
    for (const Candidate& tensor : tensors) {
      const std::size_t index = tensor.next_use % schedule_.plans.size();
      const Gap& gap = gaps_->gaps[index];
      const GapPlan& plan = schedule_.plans[index];
      const std::int32_t now = period < gap.from ? period + gaps_->period_count : period;
      if (now >= gap.to) continue;
      if (now >= plan.fetch_at) {
        if (!gap.dies) order(tensor, Move::Fetch);
      } else if (!plan.kept()) {
        order(tensor, now >= plan.drop_at ? Move::Drop : Move::WriteBack);
      }
    }
  }

  std::shared_ptr<const Trace> trace_;
  PlacementLimits limits_;
  std::optional<detail::Gaps> gaps_;
  /// Each period's room when the schedule was made.
  std::vector<std::int64_t> room_;
  detail::Schedule schedule_;
  bool first_;
  bool provisional_ = false;
  int shrinkings_ = 0;
  /// All actions by period, and where each period's share starts.
  std::vector<Action> actions_;
  std::vector<std::int32_t> first_action_;
  std::int32_t period_ = -1;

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

void Auto::choose_follower(const std::shared_ptr<const Trace>& trace) {
  auto found =
      std::ranges::find_if(followers_, [&](const auto& one) { return one->can_follow(trace); });
  if (found == followers_.begin()) return;
  if (found == followers_.end()) {
    if (followers_.size() == kMostPlans) followers_.pop_back();
    found = followers_.insert(followers_.end(), std::make_unique<Follower>(false));
  }
  std::rotate(followers_.begin(), found, found + 1);
  followers_.front()->lose_place();
}

std::int64_t Auto::budget_bytes(const PlacementContext& context) {
  if (context.on_trace && context.compute_index >= 0) choose_follower(context.trace);
  return followers_.front()->advance(context);
}

Prefetch Auto::prefetch(const PlacementContext& /*context*/) {
  return followers_.front()->due();
}

std::vector<TensorId> Auto::evict(const EvictionRequest& request) {
  return followers_.front()->victims(request);
}

}  // namespace twinmem::policies
