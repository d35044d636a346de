#include <algorithm>
#include <numeric>
#include <utility>

#include <twinmem/placement/detail/replay/virtual_engine.h>

namespace twinmem::detail {

VirtualEngine::VirtualEngine(std::shared_ptr<const Trace> trace, const PolicyChoice& policy,
                             const ReplayOptions& options)
    : trace_(std::move(trace)),
      limits_(replay_limits(*trace_, options)),
      keeps_timeline_(options.timeline),
      planner_(residency_, policy.get()),
      h2d_(options.bytes_per_second.value_or(trace_->h2d_bytes_per_second),
           trace_->d2h_bytes_per_second),
      d2h_(options.bytes_per_second.value_or(trace_->d2h_bytes_per_second),
           trace_->h2d_bytes_per_second),
      tensors_(trace_->tensors.size()),
      releases_(trace_->uses.size()) {
  // Policies plan for the link that is replayed.
  if (options.bytes_per_second) {
    auto changed = std::make_shared<Trace>(*trace_);
    changed->h2d_bytes_per_second = changed->d2h_bytes_per_second = *options.bytes_per_second;
    trace_ = std::move(changed);
  }
  sized_[0] = trace_;
  for (const TracedTensor& tensor : trace_->tensors) {
    const TensorId id = residency_.add(tensor.name, tensor.kind);
    if (tensor.bytes > 0) residency_.set_payload(id, tensor.bytes, Place::Host);
  }
  residency_.add_fixed_bytes(trace_->fixed_bytes);
  residency_.list().set_trace(trace_);

  std::vector<std::int32_t> first_released_at(trace_->uses.size() + 2);
  for (const TensorUse& use : trace_->uses) ++first_released_at[use.released_at + 1];
  std::partial_sum(first_released_at.begin(), first_released_at.end(), first_released_at.begin());
  for (std::int32_t i = 0; i < std::ssize(releases_); ++i)
    releases_[first_released_at[trace_->uses[i].released_at]++] = i;
}

void VirtualEngine::note(std::vector<Timeline::Span>& spans, TensorId id, double start,
                         double end) const {
  if (keeps_timeline_) spans.push_back({id, start, end});
}

void VirtualEngine::wait(TensorId id, double until) {
  if (until <= now_) return;
  note(result_.timeline.stalls, id, now_, until);
  result_.stall_seconds += until - now_;
  now_ = until;
}

void VirtualEngine::fetch(TensorId id) {
  Tensor& tensor = tensors_[id];
  const auto& entry = residency_.entry(id);
  if (!std::exchange(tensor.born, false)) {
    const double start = std::max(now_, h2d_.busy_until);
    tensor.arrives_at = h2d_.copy(now_, entry.bytes);
    note(result_.timeline.fetches, id, start, tensor.arrives_at);
    result_.h2d_bytes_by_kind.at(static_cast<std::size_t>(entry.kind)) += entry.bytes;
  }
  tensor.resident_since = now_;
  residency_.moved(id, Place::Device);
}

void VirtualEngine::write_back(TensorId id) {
  const auto& entry = residency_.entry(id);
  if (!entry.dirty) return;
  const double start = std::max(now_, d2h_.busy_until);
  tensors_[id].leaves_at = d2h_.copy(now_, entry.bytes);
  note(result_.timeline.write_backs, id, start, tensors_[id].leaves_at);
  result_.d2h_bytes_by_kind.at(static_cast<std::size_t>(entry.kind)) += entry.bytes;
  residency_.written_back(id);
}

void VirtualEngine::vacate(TensorId id) {
  const Tensor& tensor = tensors_[id];
  wait(id, std::max(tensor.arrives_at, tensor.leaves_at));
  note(result_.timeline.residency, id, tensor.resident_since, now_);
}

void VirtualEngine::free(TensorId id) {
  if (residency_.entry(id).on_device) vacate(id);
  if (std::exchange(tensors_[id].use, -1) >= 0) residency_.unpin(id);
  residency_.clear_payload(id);
}

void VirtualEngine::release_until(std::int64_t index) {
  for (; released_ < releases_.size(); ++released_) {
    const TensorUse& use = trace_->uses[releases_[released_]];
    if (use.released_at > index) break;
    if (tensors_[use.id].use != releases_[released_]) continue;
    tensors_[use.id].use = -1;
    residency_.unpin(use.id);
  }
}

void VirtualEngine::use(std::int64_t index) {
  const TensorId id = trace_->uses[index].id;
  Access access = trace_->uses[index].access;
  const auto& entry = residency_.entry(id);
  if (access == Access::Create || !entry.present) {
    free(id);
    residency_.set_payload(id, sized_.at(size_class_)->tensors[id].bytes, Place::Host);
    tensors_[id].born = true;
    access = Access::Create;
  }
  // If the tensor is still pinned by an earlier use, this use now holds that pin.
  if (std::exchange(tensors_[id].use, index) >= 0) {
    if (entry.writing) access = std::max(access, Access::Write);
    residency_.unpin(id);
  }
  residency_.pin(id, access);
}

void VirtualEngine::run_period(std::int64_t first, std::int64_t last) {
  for (std::int64_t i = first; i <= last; ++i) use(i);
  std::int64_t non_model_bytes = sized_.at(size_class_)->non_model_bytes[last];
  const Decision& decision =
      planner_.decide({.limits = limits_, .non_model_bytes = non_model_bytes});
  residency_.list().record_adjustment();
  residency_.list().record_non_model(non_model_bytes);
  for (const TensorId id : decision.evict) write_back(id);
  for (const TensorId id : decision.evict) {
    vacate(id);
    residency_.moved(id, Place::Host);
  }
  for (const TensorId id : decision.demand) fetch(id);
  for (const TensorId id : decision.write_back) write_back(id);
  for (const TensorId id : decision.prefetch) fetch(id);
  for (std::int64_t i = first; i <= last; ++i) {
    const TensorId id = trace_->uses[i].id;
    wait(id, tensors_[id].arrives_at);
    if (residency_.entry(id).writing) wait(id, tensors_[id].leaves_at);
  }

  const double start = now_;
  if (!trace_->period_seconds.empty()) now_ += trace_->period_seconds[last];
  const std::int64_t model_bytes = residency_.model_data().device_bytes;
  non_model_bytes += residency_.activations().device_bytes;
  result_.evictions += std::ssize(decision.evict);
  result_.peak_model_bytes = std::max(result_.peak_model_bytes, model_bytes);
  result_.peak_device_bytes = std::max(result_.peak_device_bytes, model_bytes + non_model_bytes);
  if (keeps_timeline_)
    result_.timeline.periods.push_back({start, now_, model_bytes, non_model_bytes});
}

void VirtualEngine::run_uses(std::int64_t first, std::int64_t end) {
  const auto& frees = trace_->frees;
  auto freed = std::ranges::lower_bound(frees, first, {}, &TensorFree::index);
  const auto free_until = [&](std::int64_t index) {
    for (; freed != frees.end() && freed->index <= index; ++freed) free(freed->id);
  };
  for (std::int64_t last = first; last < end; ++last) {
    if (!trace_->uses[last].adjusts) continue;
    release_until(first);
    free_until(last);
    run_period(std::exchange(first, last + 1), last);
  }
  release_until(end);
  free_until(end);
}

ReplayResult VirtualEngine::run_iteration(std::span<const TakenPass> taken) {
  if (taken.empty()) run_uses(0, std::ssize(trace_->uses));
  for (const auto [pass, size_class] : taken) {
    size_class_ = size_class;
    auto& sized = sized_.at(size_class);
    if (!sized) sized = std::make_shared<Trace>(scaled_to(*trace_, size_class));
    const TracedPass& traced = trace_->passes[pass];
    residency_.list().begin_pass(
        traced.kind, traced.module,
        planner_.policy().follows_passes() ? room_limits(limits_) : RoomLimits{});
    const auto [first, end] = uses_of_pass(*trace_, pass);
    run_uses(first, end);
  }
  release_until(std::ssize(trace_->uses));
  released_ = 0;
  residency_.end_iteration();

  for (TensorId id = 0; id < residency_.id_count(); ++id) {
    Tensor& tensor = tensors_[id];
    if (residency_.entry(id).on_device)
      note(result_.timeline.residency, id, tensor.resident_since, now_);
    tensor = {.arrives_at = tensor.arrives_at - now_, .leaves_at = tensor.leaves_at - now_};
  }
  for (Link* link : {&h2d_, &d2h_}) link->busy_until = std::max(link->busy_until - now_, 0.0);
  result_.step_seconds = std::exchange(now_, 0);
  return std::exchange(result_, {});
}

VirtualEngine::State VirtualEngine::state() const {
  std::uint64_t layout = 0;
  for (TensorId id = 0; id < residency_.id_count(); ++id) {
    const auto& entry = residency_.entry(id);
    layout = (layout + (entry.on_device ? 1 : 0) + (entry.dirty ? 2 : 0) + 1) * 0x9e3779b97f4a7c15;
    layout ^= layout >> 29;
  }
  return {layout, h2d_.busy_until, d2h_.busy_until};
}

}  // namespace twinmem::detail
