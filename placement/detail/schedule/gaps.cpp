#include <numeric>
#include <utility>

#include <twinmem/placement/detail/schedule/gaps.h>

namespace twinmem::detail {

std::vector<std::int64_t> SpanSum::totals() && {
  steps_.pop_back();
  std::partial_sum(steps_.begin(), steps_.end(), steps_.begin());
  return std::move(steps_);
}

Gaps::Gaps(const Trace& trace) : gaps(trace.uses.size()) {
  const auto count = static_cast<std::int32_t>(trace.uses.size());
  period_of.reserve(count + 1);
  for (std::int32_t i = 0; i < count; ++i) {
    period_of.push_back(period_count);
    if (!trace.uses[i].adjusts) continue;
    ++period_count;
    non_model_bytes.push_back(trace.non_model_bytes[i]);
  }
  // This is needed for a tensor that is freed after its last use.
  period_of.push_back(period_count);

  struct Latest {
    std::int32_t use = -1;
    std::int32_t freed_in = -1;
  };
  std::vector<Latest> latest(trace.tensors.size());
  SpanSum pinned(period_count);
  // The second lap finds the gaps that run into the next iteration. A free takes effect before all
  // the uses of its group.
  for (const std::int32_t lap : {0, period_count}) {
    auto freed = trace.frees.begin();
    for (std::int32_t i = 0; i <= count; ++i) {
      for (; freed != trace.frees.end() && period_of[freed->index] <= period_of[i]; ++freed) {
        std::int32_t& freed_in = latest[freed->id].freed_in;
        if (freed_in < 0) freed_in = lap + period_of[freed->index];
      }
      if (i == count) break;
      const TensorId id = trace.uses[i].id;
      const auto [opener, freed_in] = std::exchange(latest[id], {.use = lap == 0 ? i : -1});
      if (opener < 0) continue;
      Gap& gap = gaps[i];
      gap.id = id;
      gap.bytes = trace.tensors[id].bytes;
      gap.dies = freed_in >= 0 || trace.uses[i].access == Access::Create;
      gap.to = freed_in >= 0 ? freed_in : lap + period_of[i];
      gap.from = std::min(gap.to, period_of[trace.uses[opener].released_at - 1] + 1);
      pinned.add(period_of[opener], gap.from, gap.bytes);
      if (gap.from == period_count) {
        gap.from = 0;
        gap.to -= period_count;
      }
      gaps[opener].next = i;
    }
  }
  // What a group creates need not be fetched for its earlier uses of the same tensor.
  for (std::int32_t i = count - 1; i >= 0; --i) {
    const std::int32_t next = gaps[i].next;
    if (next > i && period_of[next] == period_of[i] && gaps[next].dies) gaps[i].dies = true;
  }
  // A tensor that is used after it was freed has come into being anew, which is a write.
  for (std::int32_t i = 0; i < count; ++i) {
    gaps[gaps[i].next].written = trace.uses[i].access != Access::Read || gaps[i].dies;
  }
  period_of.pop_back();
  pinned.add(0, period_count, trace.fixed_bytes);
  pinned_bytes = std::move(pinned).totals();
}

}  // namespace twinmem::detail
