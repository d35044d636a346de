#include <algorithm>
#include <numeric>
#include <utility>

#include <twinmem/tracer/detail/known_trace.h>

namespace twinmem::detail {

KnownTrace::KnownTrace(std::shared_ptr<const Trace> traced, std::vector<PassMark> marks,
                       std::int64_t number)
    : trace(std::move(traced)), passes(std::move(marks)), generation(number) {
  if (!trace) return;
  first_of_id_.resize(trace->tensors.size() + 1);
  for (const TensorUse& use : trace->uses) ++first_of_id_[use.id + 1];
  std::partial_sum(first_of_id_.begin(), first_of_id_.end(), first_of_id_.begin());
  indices_.resize(trace->uses.size());
  std::vector<std::int64_t> next = first_of_id_;
  for (std::int64_t i = 0; i < std::ssize(trace->uses); ++i) {
    indices_[next[trace->uses[i].id]++] = i;
  }
}

std::span<const std::int64_t> KnownTrace::indices_of(TensorId id) const {
  if (id + 1 >= std::ssize(first_of_id_)) return {};
  return {indices_.begin() + first_of_id_[id], indices_.begin() + first_of_id_[id + 1]};
}

std::optional<std::size_t> KnownTrace::find_pass(PassKey key, std::size_t first) const {
  for (std::size_t i = first; i < passes.size(); ++i) {
    if (passes[i].key == key) return i;
  }
  return std::nullopt;
}

bool KnownTrace::starts_with(std::span<const PassMark> marks) const {
  return marks.size() <= passes.size() &&
         std::ranges::equal(marks, std::span(passes).first(marks.size()), {}, &PassMark::key,
                            &PassMark::key);
}

void KnownTrace::amend(const std::function<void(Trace&)>& change) {
  auto amended = std::make_shared<Trace>(*trace);
  change(*amended);
  trace = std::move(amended);
}

}  // namespace twinmem::detail
