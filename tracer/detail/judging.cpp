// The part of ComputeList that compares a finished iteration with the trace, and learns from it.
#include <algorithm>
#include <numeric>
#include <utility>

#include <absl/hash/hash.h>

#include <twinmem/tracer/detail/compute_list.h>
#include <twinmem/tracer/detail/groups.h>

namespace twinmem::detail {
namespace {

constexpr std::size_t kMostFormerTraces = 3;
/// So many iterations in a row that leave out the same passes become the trace. The count doubles
/// each time, so a loop whose number of passes is random soon stays with its longest trace.
constexpr std::int64_t kFirstShortStreak = 4;
constexpr std::int64_t kMostDoublings = 4;
/// After so many that leave out any passes, the next that is as long as all of them does.
constexpr std::int64_t kLongShortRun = 32;
/// A use on its own, such as that of a weight that is printed, puts up to two out of place.
constexpr std::int64_t kSurprisesOfPass = 2;
/// The first iterations of any loop differ from each other. After so many, it is the model's
/// choice.
constexpr std::int64_t kPathsOfStraying = 4;

bool same_passes(std::span<const TracedPass> a, std::span<const TracedPass> b) {
  return std::ranges::equal(a, b, alike);
}

}  // namespace

void ComputeList::raise_curve() {
  std::vector<std::int32_t> class_at(trace()->uses.size());
  largest_class_ = now_.taken.empty() ? 0 : kSizeClassCount - 1;
  for (const auto [pass, size_class] : now_.taken) {
    const auto [first, end] = uses_of_pass(*trace(), pass);
    std::fill(class_at.begin() + first, class_at.begin() + end, size_class);
    largest_class_ = std::min(largest_class_, size_class);
  }
  for (std::int32_t size_class = 0; size_class < kSizeClassCount; ++size_class) {
    if (size_class > 0 && !known_.sizes.copy(size_class)) continue;
    const Trace& sized = *known_.sized(size_class);
    std::vector<std::int64_t> curve = sized.non_model_bytes;
    for (std::size_t i = 0; i < now_.places.size(); ++i) {
      const std::int32_t place = now_.places[i];
      if (place < 0 || !sized.uses[place].adjusts || class_at[place] < size_class) continue;
      curve[place] = std::max(curve[place], now_.trace.non_model_bytes[i]);
    }
    if (curve == sized.non_model_bytes) continue;
    known_.amend(size_class, [&](Trace& amended) {
      amended.non_model_bytes = std::move(curve);
      spread_over_groups(amended);
    });
  }
}

void ComputeList::raise_activations(absl::FunctionRef<std::int64_t(TensorId)> bytes_of) {
  for (std::int32_t size_class = 0; size_class <= largest_class_; ++size_class) {
    const std::vector<TracedTensor>& traced = known_.sized(size_class)->tensors;
    std::vector<TensorId> grown;
    for (TensorId id = 0; id < std::ssize(traced); ++id) {
      if (bytes_of(id) > traced[id].bytes) grown.push_back(id);
    }
    if (grown.empty()) continue;
    known_.amend(size_class, [&](Trace& amended) {
      for (const TensorId id : grown) amended.tensors[id].bytes = bytes_of(id);
    });
  }
}

bool ComputeList::covered() const {
  const auto& passes = now_.trace.passes;
  return !now_.unforeseen_pass && !passes.empty() && passes.size() < known_.passes().size() &&
         now_.surprises <= kSurprisesOfPass * std::ssize(passes);
}

bool ComputeList::strays() {
  std::size_t path = 0;
  for (const TensorUse& use : now_.trace.uses) path = absl::HashOf(path, use.id);
  const bool is_new = std::exchange(last_path_, path) != path;
  const bool foreseen = !now_.trace.passes.empty() && !now_.unforeseen_pass;
  new_paths_ = is_new ? new_paths_ + (foreseen ? 1 : 0) : 0;
  return foreseen && new_paths_ > kPathsOfStraying &&
         4 * now_.lost_uses <= 3 * std::ssize(now_.trace.uses);
}

bool ComputeList::stays_short() {
  ShortRun& run = short_run_;
  run.streak = same_passes(now_.trace.passes, run.passes) ? run.streak + 1 : 1;
  run.passes = now_.trace.passes;
  run.most_passes = std::max(run.most_passes, run.passes.size());
  if (++run.iterations >= kLongShortRun && run.passes.size() == run.most_passes) return true;
  if (run.streak < kFirstShortStreak << std::min(shortenings_, kMostDoublings)) return false;
  ++shortenings_;
  return true;
}

KnownTrace ComputeList::learn(const Describe& describe) {
  auto traced = std::make_shared<Trace>(now_.trace);
  describe(*traced);
  std::erase_if(former_, [&](const KnownTrace& other) {
    return same_passes(other.passes(), traced->passes);
  });
  return {std::move(traced), ++generations_};
}

void ComputeList::remember(KnownTrace other) {
  former_.push_front(std::move(other));
  if (former_.size() > kMostFormerTraces) former_.pop_back();
}

Outcome ComputeList::judge(const Describe& describe) {
  const auto& passes = now_.trace.passes;
  const bool valid = !std::exchange(departed_, false) && trace();
  const bool of_warmup = std::exchange(warmup_trace_, !trace());
  const bool was_saved = std::exchange(saved_trace_, false);
  const bool was_proven = std::exchange(known_.proven, false);
  if (valid && now_.trace.uses == trace()->uses && now_.trace.frees == trace()->frees) {
    if (passes != trace()->passes) {
      known_.change_passes(passes);
      now_.taken.clear();
    }
    known_.proven = true;
    new_paths_ = 0;
    std::iota(now_.places.begin(), now_.places.end(), 0);
    return Outcome::Kept;
  }
  if (was_saved) return Outcome::PassedOver;
  if (!valid) former_.clear();
  const bool is_covered = valid && !of_warmup && covered();
  if (is_covered && !stays_short()) {
    known_.proven = true;
    return Outcome::Covered;
  }
  if (valid && !is_covered && strays()) return Outcome::Strayed;
  const bool other_passes =
      valid && !known_.passes().empty() && !same_passes(passes, known_.passes());
  KnownTrace learned = learn(describe);
  if (other_passes && was_proven && !is_covered) {
    remember(std::move(learned));
    return Outcome::PassedOver;
  }
  std::swap(known_, learned);
  if (other_passes) remember(std::move(learned));
  return Outcome::Replaced;
}

void ComputeList::match_periods(Outcome outcome) {
  traced_periods_.clear();
  if (outcome == Outcome::PassedOver || timed()) return;
  std::vector<std::int32_t> period_of;
  std::int32_t periods = 0;
  for (const TensorUse& use : trace()->uses) period_of.push_back(use.adjusts ? periods++ : -1);
  for (std::size_t i = 0; i < now_.places.size(); ++i) {
    if (!now_.trace.uses[i].adjusts) continue;
    const std::int64_t place =
        outcome == Outcome::Replaced ? static_cast<std::int64_t>(i) : now_.places[i];
    traced_periods_.push_back(place < 0 ? -1 : period_of[place]);
  }
}

Outcome ComputeList::end_iteration(const Describe& describe) {
  Outcome outcome = Outcome::PassedOver;
  if (!now_.trace.uses.empty()) {
    finish_recording();
    outcome = judge(describe);
    if (confirms_trace(outcome)) raise_curve();
    if (is_steady(outcome)) known_.note_taken(std::move(now_.taken));
    if (outcome != Outcome::Covered) short_run_ = {};
  }
  match_periods(outcome);
  start_recording();
  return outcome;
}

}  // namespace twinmem::detail
