#include <algorithm>
#include <numeric>
#include <utility>

#include <twinmem/tracer/detail/known_trace.h>

namespace twinmem::detail {
namespace {

constexpr std::size_t kMostRecentIterations = 32;
/// Bounds the time that replay takes for them.
constexpr std::size_t kMostRecentUses = 500'000;
/// A loop whose last iterations have all been the same is taken to go on so.
constexpr std::ptrdiff_t kSameOfRegularLoop = 8;

}  // namespace

KnownTrace::KnownTrace(std::shared_ptr<const Trace> traced, std::int64_t number)
    : trace(std::move(traced)), generation(number) {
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

std::span<const TracedPass> KnownTrace::passes() const {
  if (!trace) return {};
  return trace->passes;
}

std::optional<std::size_t> KnownTrace::find_pass(const TracedPass& pass, std::size_t first) const {
  for (std::size_t i = first; i < passes().size(); ++i) {
    if (alike(passes()[i], pass)) return i;
  }
  return std::nullopt;
}

bool KnownTrace::starts_with(std::span<const TracedPass> others) const {
  return others.size() <= passes().size() &&
         std::ranges::equal(others, passes().first(others.size()), alike);
}

void KnownTrace::amend(const ChangeTrace& change) {
  for (std::int32_t size_class = 0; size_class < kSizeClassCount; ++size_class) {
    amend(size_class, change);
  }
}

void KnownTrace::amend(std::int32_t size_class, const ChangeTrace& change) {
  size_class == 0 ? detail::amend(trace, change) : sizes.amend_copy(size_class, change);
}

void KnownTrace::change_passes(const std::vector<TracedPass>& others) {
  sizes = {};
  recent_.clear();
  amend([&](Trace& amended) { amended.passes = others; });
}

void KnownTrace::note_taken(std::vector<TakenPass> taken) {
  if (taken.empty()) return;
  recent_.push_back(std::move(taken));
  const std::size_t most =
      std::clamp<std::size_t>(kMostRecentUses / trace->uses.size(), 1, kMostRecentIterations);
  if (recent_.size() > most) recent_.pop_front();
}

std::shared_ptr<const Trace> KnownTrace::as_taken() const {
  if (recent_.empty()) return trace;
  const std::vector<TakenPass>& last = recent_.back();
  const bool regular =
      std::all_of(recent_.end() - std::min(kSameOfRegularLoop, std::ssize(recent_)), recent_.end(),
                  [&](const auto& other) { return other == last; });
  const std::int32_t size_class = last.front().size_class;
  if (regular && last.size() == passes().size() &&
      std::ranges::count(last, size_class, &TakenPass::size_class) == std::ssize(last)) {
    return sized(size_class);
  }
  auto taken = std::make_shared<Trace>(*trace);
  taken->recent.assign(regular ? recent_.end() - 1 : recent_.begin(), recent_.end());
  return taken;
}

}  // namespace twinmem::detail
