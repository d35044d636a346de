// The part of ComputeList that records an iteration and follows it through the trace.
#include <algorithm>
#include <utility>

#include <twinmem/tracer/detail/compute_list.h>
#include <twinmem/tracer/detail/groups.h>

namespace twinmem::detail {
namespace {

/// How many of a tensor's uses are tried when looking for the place in the trace.
constexpr std::int64_t kMostTries = 64;
/// One use alone moves the index over at most this part of the trace.
constexpr std::int64_t kSkipsInTrace = 16;
/// A jump costs time for each tensor that it passes, and one backwards passes all. An iteration may
/// pass so many for each tensor and for each of its uses, and some more. That keeps its time
/// linear, however lost it is.
constexpr std::int64_t kJumpAllowance = 4;
constexpr std::int64_t kFreeJumpDistance = 1 << 16;

}  // namespace

bool ComputeList::has_room(std::size_t count) {
  if (!now_.overflowed && std::cmp_greater_equal(count, most_uses_)) {
    first_handle_ += std::ssize(now_.trace.uses);
    now_ = {.taken = std::move(now_.taken), .next_pass = now_.next_pass, .overflowed = true};
  }
  return !now_.overflowed;
}

bool ComputeList::take_up_former_trace() {
  if (now_.overflowed) return false;
  const auto found = std::ranges::find_if(
      former_, [&](const KnownTrace& other) { return other.starts_with(now_.trace.passes); });
  if (found == former_.end()) return false;
  std::swap(known_, *found);
  std::rotate(former_.begin(), found, found + 1);
  std::ranges::fill(now_.places, -1);
  now_.taken.clear();
  for (std::int32_t pass = 0; pass + 1 < std::ssize(now_.trace.passes); ++pass) {
    now_.taken.push_back({pass});
  }
  now_.surprises = now_.lost_uses = 0;
  now_.unforeseen_pass = false;
  period_place_ = -1;
  return true;
}

bool ComputeList::begin_pass(PassKind kind, std::string_view module, const RoomLimits& limits) {
  auto& passes = now_.trace.passes;
  const TracedPass begun{kind, std::string(module), std::ssize(now_.trace.uses)};
  if (has_room(passes.size())) passes.push_back(begun);
  probe_ = kNever;
  // A trace without passes is followed by its uses alone, until the iteration has outgrown it.
  if (known_.passes().empty()) {
    return trace() && !now_.overflowed && now_.trace.uses.size() < trace()->uses.size();
  }
  std::optional<std::size_t> pass = known_.find_pass(begun, now_.next_pass);
  // Changing plans in the middle of an iteration costs more than skipping a part of this one.
  const bool better_start = passes.size() == 1 && pass != 0;
  if ((!pass || better_start) && take_up_former_trace()) pass = passes.size() - 1;
  if (!pass) {
    now_.unforeseen_pass = true;
    return false;
  }
  if (now_.taken.empty() && known_.sizes.outdated(*trace(), limits)) {
    known_.sizes = {*trace(), limits};
  }
  probe_ = known_.sizes.probe_of(*pass);
  now_.taken.push_back({static_cast<std::int32_t>(*pass), size_class()});
  now_.next_pass = *pass + 1;
  index_ = known_.passes()[*pass].start - 1;
  return true;
}

std::int64_t ComputeList::begin_use(TensorId id, Access access) {
  follow(id, access);
  previous_id_ = id;
  auto& uses = now_.trace.uses;
  if (!has_room(uses.size())) return kUnrecorded;
  uses.push_back({.id = id, .access = access, .released_at = kNever});
  now_.trace.non_model_bytes.push_back(0);
  now_.places.push_back(on_trace() ? static_cast<std::int32_t>(index_) : -1);
  return first_handle_ + std::ssize(uses) - 1;
}

std::optional<std::int64_t> ComputeList::find_place(TensorId id, Access access) const {
  const auto& uses = trace()->uses;
  const std::int64_t count = std::ssize(uses);
  const auto indices = known_.indices_of(id);
  const auto ahead = std::ranges::upper_bound(indices, index_) - indices.begin();
  for (std::int64_t i = 0; i < std::min<std::int64_t>(std::ssize(indices), kMostTries); ++i) {
    const std::int64_t index = indices[(ahead + i) % indices.size()];
    if (uses[(index + count - 1) % count].id == previous_id_ &&
        (uses[index].access == Access::Create) == (access == Access::Create)) {
      return index;
    }
  }
  // A model that chooses its path has skipped what lies between here and the tensor's next use.
  const bool skips = new_paths_ > 0 && ahead < std::ssize(indices) &&
                     (indices[ahead] - index_) * kSkipsInTrace <= count;
  return skips ? std::optional(indices[ahead]) : std::nullopt;
}

void ComputeList::follow(TensorId id, Access access) {
  if (!trace()) {
    ++index_;
    return;
  }
  const auto& uses = trace()->uses;
  now_.jump_debt -= kJumpAllowance;
  lost_ = false;
  if (index_ + 1 < std::ssize(uses) && uses[index_ + 1].id == id) {
    ++index_;
    return;
  }
  ++now_.surprises;
  const std::optional<std::int64_t> place = find_place(id, access);
  const std::int64_t tensor_count = std::ssize(trace()->tensors);
  lost_ = !place || now_.jump_debt > kFreeJumpDistance + kJumpAllowance * tensor_count;
  if (!place || lost_) {
    ++now_.lost_uses;
    return;
  }
  now_.jump_debt += *place > index_ ? std::min(*place - index_, tensor_count) : tensor_count;
  index_ = *place;
}

void ComputeList::mark_written(std::int64_t handle) {
  if (handle < first_handle_) return;
  Access& access = now_.trace.uses[handle - first_handle_].access;
  if (access == Access::Read) access = Access::Write;
}

void ComputeList::end_use(std::int64_t handle) {
  if (handle < first_handle_) return;
  const std::int64_t index = handle - first_handle_;
  now_.trace.uses[index].released_at = std::max(index + 1, now_.group_start);
}

void ComputeList::record_free(TensorId id) {
  if (!has_room(now_.trace.frees.size())) return;
  now_.trace.frees.push_back({.id = id, .index = std::ssize(now_.trace.uses)});
}

void ComputeList::end_period() {
  const std::int64_t place = std::exchange(period_place_, on_trace() ? index_ : -1);
  if (place == period_place_) return;
  const std::int64_t peak_bytes = std::exchange(period_peak_bytes_, 0);
  if (place < probe_ || place >= uses_of_pass(*trace(), now_.next_pass - 1).second) return;
  probe_ = kNever;
  size_class_ = known_.sizes.classify(*trace(), place, peak_bytes);
  if (!now_.taken.empty()) now_.taken.back().size_class = size_class_;
}

bool ComputeList::record_adjustment() {
  end_period();
  if (now_.group_start == std::ssize(now_.trace.uses)) return false;
  now_.trace.uses.back().adjusts = true;
  ++now_.period_count;
  now_.group_start = std::ssize(now_.trace.uses);
  return true;
}

void ComputeList::record_non_model(std::int64_t bytes) {
  period_peak_bytes_ = std::max(period_peak_bytes_, bytes);
  std::int64_t& peak = now_.group_start == 0 ? now_.leading_non_model_bytes
                                             : now_.trace.non_model_bytes[now_.group_start - 1];
  peak = std::max(peak, bytes);
}

void ComputeList::finish_recording() {
  auto& uses = now_.trace.uses;
  auto& curve = now_.trace.non_model_bytes;
  record_adjustment();
  // What came before the first use belongs to the last period, since iterations follow each other.
  curve.back() = std::max(curve.back(), now_.leading_non_model_bytes);
  for (TensorUse& use : uses) {
    use.released_at = std::min<std::int64_t>(use.released_at, std::ssize(uses));
  }
  spread_over_groups(now_.trace);
}

void ComputeList::start_recording() {
  first_handle_ += std::ssize(now_.trace.uses);
  now_ = {};
  index_ = -1;
  period_place_ = -1;
  probe_ = kNever;
  lost_ = false;
}

void ComputeList::set_trace(std::shared_ptr<const Trace> trace) {
  known_ = {std::move(trace), ++generations_};
  former_.clear();
  now_.trace.frees.clear();
  std::ranges::fill(now_.places, -1);
  now_.taken.clear();
  probe_ = kNever;
  departed_ = false;
}

void ComputeList::follow_saved_trace(std::shared_ptr<const Trace> trace) {
  set_trace(std::move(trace));
  index_ = -1;
  saved_trace_ = true;
}

KnownTrace* ComputeList::find(std::int64_t generation) {
  if (known_.generation == generation) return &known_;
  const auto found = std::ranges::find(former_, generation, &KnownTrace::generation);
  return found == former_.end() ? nullptr : &*found;
}

std::int64_t ComputeList::next_use(TensorId id) const {
  const auto indices = known_.indices_of(id);
  if (indices.empty()) return kNever;
  const auto next = std::upper_bound(indices.begin(), indices.end(), index_);
  return next != indices.end() ? *next : indices.front() + std::ssize(trace()->uses);
}

}  // namespace twinmem::detail
