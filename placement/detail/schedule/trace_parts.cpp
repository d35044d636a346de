#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include <twinmem/placement/detail/schedule/gaps.h>
#include <twinmem/placement/detail/schedule/trace_parts.h>
#include <twinmem/tracer/detail/groups.h>
#include <twinmem/tracer/detail/size_classes.h>

namespace twinmem::detail {
namespace {

bool is_activation(const TracedTensor& tensor) {
  return tensor.kind == TensorKind::Activation;
}

/// For each period, the activations that would exist if no result were kept.
std::vector<std::int64_t> saved_bytes(const Trace& trace) {
  Trace saved = activations_of(trace);
  for (TracedTensor& tensor : saved.tensors) {
    if (tensor.saves_seconds > 0) tensor.bytes = 0;
  }
  return existing_bytes(saved);
}

}  // namespace

bool has_activations(const Trace& trace) {
  return std::ranges::any_of(trace.tensors, [](const TracedTensor& tensor) {
    return is_activation(tensor) && tensor.bytes > 0;
  });
}

Trace model_data_of(Trace trace) {
  for (TracedTensor& tensor : trace.tensors) {
    if (is_activation(tensor)) tensor.bytes = 0;
  }
  return trace;
}

Trace activations_of(Trace trace) {
  for (TracedTensor& tensor : trace.tensors) {
    if (!is_activation(tensor)) tensor.bytes = 0;
  }
  trace.fixed_bytes = 0;
  return trace;
}

std::vector<std::int64_t> existing_bytes(const Trace& trace) {
  const Gaps gaps(trace);
  SpanSum sum(gaps.period_count);
  for (const Gap& gap : gaps.gaps) sum.add(gap.from, gap.to, gap.bytes);
  std::vector<std::int64_t> bytes = std::move(sum).totals();
  std::ranges::transform(bytes, gaps.pinned_bytes, bytes.begin(), std::plus<>());
  return bytes;
}

Trace with_resident_activations(const Trace& trace) {
  Trace plain = model_data_of(trace);
  const auto stays = [&](const auto& use) { return !is_activation(trace.tensors[use.id]); };
  if (std::ranges::none_of(trace.uses, stays)) return plain;
  plain.uses.clear();
  plain.non_model_bytes.clear();
  plain.period_seconds.clear();
  std::erase_if(plain.frees, std::not_fn(stays));

  // A period that has no use left joins the one before it, or at the start the one after it.
  const std::vector<std::int64_t> saved = saved_bytes(trace);
  std::vector<std::int64_t> new_index(trace.uses.size() + 1);
  std::size_t period = 0;
  std::int64_t peak_bytes = 0;
  double seconds = 0;
  for (std::size_t i = 0; i < trace.uses.size(); ++i) {
    const TensorUse& use = trace.uses[i];
    if (stays(use)) {
      plain.uses.push_back(use);
      plain.non_model_bytes.push_back(0);
      plain.period_seconds.push_back(0);
    }
    new_index[i + 1] = std::ssize(plain.uses);
    if (use.access == Access::Read) seconds += trace.tensors[use.id].saves_seconds;
    if (!use.adjusts) continue;
    peak_bytes = std::max(peak_bytes, trace.non_model_bytes[i] + saved[period++]);
    if (!trace.period_seconds.empty()) seconds += trace.period_seconds[i];
    if (plain.uses.empty()) continue;
    plain.uses.back().adjusts = true;
    plain.non_model_bytes.back() =
        std::max(plain.non_model_bytes.back(), std::exchange(peak_bytes, 0));
    plain.period_seconds.back() += std::exchange(seconds, 0);
  }
  spread_over_groups(plain);
  for (TensorUse& use : plain.uses) use.released_at = new_index[use.released_at];
  for (TensorFree& freed : plain.frees) freed.index = new_index[freed.index];
  for (TracedPass& pass : plain.passes) pass.start = new_index[pass.start];
  for (TracedTensor& tensor : plain.tensors) tensor.saves_seconds = 0;
  if (trace.period_seconds.empty()) plain.period_seconds.clear();
  return plain;
}

Trace unrolled(const Trace& trace) {
  std::array<Trace, kSizeClassCount> sized;
  std::int32_t smallest = 0;
  for (const auto& iteration : trace.recent) {
    for (const TakenPass& taken : iteration) smallest = std::max(smallest, taken.size_class);
  }
  for (std::int32_t each = 0; each <= smallest; ++each) sized.at(each) = scaled_to(trace, each);
  Trace all{.tensors = sized.at(smallest).tensors,
            .fixed_bytes = trace.fixed_bytes,
            .limits = trace.limits};
  for (const auto& iteration : trace.recent) {
    for (const auto [pass, size_class] : iteration) {
      const auto [first, end] = uses_of_pass(trace, pass);
      const std::int64_t shift = std::ssize(all.uses) - first;
      for (std::int64_t i = first; i < end; ++i) {
        TensorUse& use = all.uses.emplace_back(trace.uses[i]);
        use.released_at = std::min(use.released_at, end) + shift;
        all.non_model_bytes.push_back(sized.at(size_class).non_model_bytes[i]);
      }
      for (auto freed = std::ranges::lower_bound(trace.frees, first, {}, &TensorFree::index);
           freed != trace.frees.end() && freed->index <= end; ++freed) {
        all.frees.push_back({freed->id, freed->index + shift});
      }
    }
  }
  if (!all.uses.empty()) all.uses.back().adjusts = true;
  return all;
}

}  // namespace twinmem::detail
