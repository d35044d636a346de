#include <algorithm>
#include <numeric>
#include <utility>

#include <twinmem/tracer/detail/compute_list.h>

namespace twinmem::detail {
namespace {

/// How many of a tensor's uses are tried when looking for the place in the trace.
constexpr std::int64_t kMostTries = 64;

}  // namespace

std::int64_t ComputeList::begin_use(TensorId id, Access access) {
  follow(id);
  previous_id_ = id;
  const std::int64_t handle = std::ssize(recording_.uses);
  if (handle >= most_uses_) {
    overflowed_ = true;
    return kUnrecorded;
  }
  recording_.uses.push_back({.id = id, .access = access, .released_at = kNever});
  recording_.non_model_bytes.push_back(0);
  return handle;
}

void ComputeList::follow(TensorId id) {
  if (!trace_) {
    ++index_;
    return;
  }
  const auto& uses = trace_->uses;
  const std::int64_t count = std::ssize(uses);
  lost_ = false;
  if (index_ + 1 < count && uses[index_ + 1].id == id) {
    ++index_;
    return;
  }
  const auto indices = indices_of(id);
  const auto ahead = std::upper_bound(indices.begin(), indices.end(), index_) - indices.begin();
  for (std::int64_t i = 0; i < std::min<std::int64_t>(std::ssize(indices), kMostTries); ++i) {
    const std::int64_t index = indices[(ahead + i) % indices.size()];
    if (uses[(index + count - 1) % count].id == previous_id_) {
      index_ = index;
      ++jumps_;
      return;
    }
  }
  lost_ = true;
}

void ComputeList::mark_written(std::int64_t handle) {
  if (handle == kUnrecorded) return;
  Access& access = recording_.uses[handle].access;
  if (access == Access::Read) access = Access::Write;
}

void ComputeList::end_use(std::int64_t handle) {
  if (handle == kUnrecorded) return;
  recording_.uses[handle].released_at = std::max(handle + 1, group_start_);
}

void ComputeList::record_free(TensorId id) {
  if (std::ssize(recording_.frees) >= most_uses_) {
    overflowed_ = true;
  } else {
    recording_.frees.push_back({.id = id, .index = std::ssize(recording_.uses)});
  }
}

bool ComputeList::record_adjustment() {
  if (group_start_ == std::ssize(recording_.uses)) return false;
  recording_.uses.back().adjusts = true;
  group_start_ = std::ssize(recording_.uses);
  return true;
}

void ComputeList::record_non_model(std::int64_t bytes) {
  std::int64_t& peak =
      group_start_ == 0 ? leading_non_model_bytes_ : recording_.non_model_bytes[group_start_ - 1];
  peak = std::max(peak, bytes);
}

void ComputeList::finish_recording() {
  auto& uses = recording_.uses;
  auto& curve = recording_.non_model_bytes;
  record_adjustment();
  // What came before the first use belongs to the last period, since iterations follow each other.
  curve.back() = std::max(curve.back(), leading_non_model_bytes_);
  for (std::int64_t i = std::ssize(uses) - 1; i >= 0; --i) {
    uses[i].released_at = std::min<std::int64_t>(uses[i].released_at, std::ssize(uses));
    if (!uses[i].adjusts) curve[i] = curve[i + 1];
  }
}

void ComputeList::raise_curve() {
  const auto& seen = recording_.non_model_bytes;
  if (std::equal(seen.begin(), seen.end(), trace_->non_model_bytes.begin(), std::less_equal<>())) {
    return;
  }
  amend_trace([&](Trace& trace) {
    auto& curve = trace.non_model_bytes;
    for (std::size_t i = 0; i < curve.size(); ++i) curve[i] = std::max(curve[i], seen[i]);
  });
}

bool ComputeList::end_iteration(const std::function<void(Trace&)>& describe) {
  bool kept = false;
  if (!recording_.uses.empty() && !overflowed_) {
    finish_recording();
    kept = trace_ && !departed_ && recording_.uses == trace_->uses &&
           recording_.frees == trace_->frees;
    const bool adopted = std::exchange(saved_trace_, false);
    if (kept) {
      raise_curve();
    } else if (!adopted) {
      auto traced = std::make_shared<Trace>(recording_);
      describe(*traced);
      set_trace(std::move(traced));
    }
    departed_ = false;
  }
  recording_.uses.clear();
  recording_.frees.clear();
  recording_.non_model_bytes.clear();
  group_start_ = 0;
  leading_non_model_bytes_ = 0;
  index_ = -1;
  lost_ = false;
  overflowed_ = false;
  ++jumps_;
  return kept;
}

void ComputeList::set_trace(std::shared_ptr<const Trace> trace) {
  trace_ = std::move(trace);
  recording_.frees.clear();
  departed_ = false;
  ++jumps_;
  indices_.clear();
  first_of_id_.clear();
  ++generation_;
  if (!trace_) return;
  first_of_id_.resize(trace_->tensors.size() + 1);
  for (const TensorUse& use : trace_->uses) ++first_of_id_[use.id + 1];
  std::partial_sum(first_of_id_.begin(), first_of_id_.end(), first_of_id_.begin());
  indices_.resize(trace_->uses.size());
  std::vector<std::int64_t> next = first_of_id_;
  for (std::int64_t i = 0; i < std::ssize(trace_->uses); ++i) {
    indices_[next[trace_->uses[i].id]++] = i;
  }
}

void ComputeList::follow_saved_trace(std::shared_ptr<const Trace> trace) {
  set_trace(std::move(trace));
  index_ = -1;
  saved_trace_ = true;
}

void ComputeList::amend_trace(const std::function<void(Trace&)>& amend) {
  auto amended = std::make_shared<Trace>(*trace_);
  amend(*amended);
  trace_ = std::move(amended);
}

std::span<const std::int64_t> ComputeList::indices_of(TensorId id) const {
  if (id + 1 >= std::ssize(first_of_id_)) return {};
  return {indices_.begin() + first_of_id_[id], indices_.begin() + first_of_id_[id + 1]};
}

std::int64_t ComputeList::next_use(TensorId id) const {
  const auto indices = indices_of(id);
  if (indices.empty()) return kNever;
  const auto next = std::upper_bound(indices.begin(), indices.end(), index_);
  return next != indices.end() ? *next : indices.front() + std::ssize(indices_);
}

}  // namespace twinmem::detail
