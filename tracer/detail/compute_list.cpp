#include <algorithm>
#include <numeric>
#include <utility>

#include <twinmem/tracer/detail/compute_list.h>

namespace twinmem::detail {
namespace {

/// How many of a tensor's uses are tried when looking for the place in the trace.
constexpr std::int64_t kMostTries = 64;
constexpr std::size_t kMostFormerTraces = 3;
/// So many iterations in a row that leave out the same passes become the trace. The count doubles
/// each time, so a loop whose number of passes is random soon stays with its longest trace.
constexpr std::int64_t kFirstShortStreak = 4;
constexpr std::int64_t kMostDoublings = 4;
/// After so many that leave out any passes, the next that is as long as all of them does.
constexpr std::int64_t kLongShortRun = 32;
/// What follows a pass, such as clipping, can belong to another pass in the trace. Finding it there
/// takes up to two uses.
constexpr std::int64_t kSurprisesOfPass = 2;

bool same_keys(const std::vector<PassMark>& a, const std::vector<PassMark>& b) {
  return std::ranges::equal(a, b, {}, &PassMark::key, &PassMark::key);
}

}  // namespace

bool ComputeList::has_room(std::size_t count) {
  if (!now_.overflowed && std::cmp_greater_equal(count, most_uses_)) {
    first_handle_ += std::ssize(now_.trace.uses);
    now_ = {.next_pass = now_.next_pass, .overflowed = true};
  }
  return !now_.overflowed;
}

bool ComputeList::take_up_former_trace() {
  if (now_.overflowed) return false;
  const auto found = std::ranges::find_if(
      former_, [&](const KnownTrace& other) { return other.starts_with(now_.passes); });
  if (found == former_.end()) return false;
  std::swap(known_, *found);
  std::rotate(former_.begin(), found, found + 1);
  std::ranges::fill(now_.places, -1);
  now_.surprises = 0;
  now_.unforeseen_pass = false;
  ++jumps_;
  return true;
}

bool ComputeList::begin_pass(PassKey key) {
  if (has_room(now_.passes.size())) now_.passes.push_back({key, std::ssize(now_.trace.uses)});
  // A trace without marks is followed by its uses alone, until the iteration has outgrown it.
  if (known_.passes.empty()) {
    return trace() && !now_.overflowed && now_.trace.uses.size() < trace()->uses.size();
  }
  std::optional<std::size_t> pass = known_.find_pass(key, now_.next_pass);
  // Changing plans in the middle of an iteration costs more than skipping a part of this one.
  const bool better_start = now_.passes.size() == 1 && pass != 0;
  if ((!pass || better_start) && take_up_former_trace()) pass = now_.passes.size() - 1;
  if (!pass) {
    now_.unforeseen_pass = true;
    return false;
  }
  now_.next_pass = *pass + 1;
  const std::int64_t before = known_.passes[*pass].start - 1;
  if (std::exchange(index_, before) != before) ++jumps_;
  return true;
}

std::int64_t ComputeList::begin_use(TensorId id, Access access) {
  follow(id);
  previous_id_ = id;
  auto& uses = now_.trace.uses;
  if (!has_room(uses.size())) return kUnrecorded;
  uses.push_back({.id = id, .access = access, .released_at = kNever});
  now_.trace.non_model_bytes.push_back(0);
  now_.places.push_back(on_trace() ? static_cast<std::int32_t>(index_) : -1);
  return first_handle_ + std::ssize(uses) - 1;
}

void ComputeList::follow(TensorId id) {
  if (!trace()) {
    ++index_;
    return;
  }
  const auto& uses = trace()->uses;
  const std::int64_t count = std::ssize(uses);
  lost_ = false;
  if (index_ + 1 < count && uses[index_ + 1].id == id) {
    ++index_;
    return;
  }
  ++now_.surprises;
  const auto indices = known_.indices_of(id);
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

bool ComputeList::record_adjustment() {
  if (now_.group_start == std::ssize(now_.trace.uses)) return false;
  now_.trace.uses.back().adjusts = true;
  ++now_.period_count;
  now_.group_start = std::ssize(now_.trace.uses);
  return true;
}

void ComputeList::record_non_model(std::int64_t bytes) {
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
  for (std::int64_t i = std::ssize(uses) - 1; i >= 0; --i) {
    uses[i].released_at = std::min<std::int64_t>(uses[i].released_at, std::ssize(uses));
    if (!uses[i].adjusts) curve[i] = curve[i + 1];
  }
}

void ComputeList::raise_curve() {
  const std::vector<TensorUse>& uses = trace()->uses;
  std::vector<std::int64_t> curve = trace()->non_model_bytes;
  for (std::size_t i = 0; i < now_.places.size(); ++i) {
    const std::int32_t place = now_.places[i];
    if (place < 0 || !uses[place].adjusts) continue;
    curve[place] = std::max(curve[place], now_.trace.non_model_bytes[i]);
  }
  if (curve == trace()->non_model_bytes) return;
  for (std::int64_t i = std::ssize(uses) - 2; i >= 0; --i) {
    if (!uses[i].adjusts) curve[i] = curve[i + 1];
  }
  amend_trace([&](Trace& amended) { amended.non_model_bytes = std::move(curve); });
}

bool ComputeList::covered() const {
  return !now_.unforeseen_pass && !now_.passes.empty() &&
         now_.passes.size() < known_.passes.size() &&
         now_.surprises <= kSurprisesOfPass * std::ssize(now_.passes);
}

bool ComputeList::stays_short() {
  ShortRun& run = short_run_;
  run.streak = same_keys(now_.passes, run.passes) ? run.streak + 1 : 1;
  run.passes = now_.passes;
  run.most_passes = std::max(run.most_passes, run.passes.size());
  if (++run.iterations >= kLongShortRun && run.passes.size() == run.most_passes) return true;
  if (run.streak < kFirstShortStreak << std::min(shortenings_, kMostDoublings)) return false;
  ++shortenings_;
  return true;
}

KnownTrace ComputeList::learn(const Describe& describe) {
  auto traced = std::make_shared<Trace>(now_.trace);
  describe(*traced);
  std::erase_if(former_,
                [&](const KnownTrace& other) { return same_keys(other.passes, now_.passes); });
  return {std::move(traced), now_.passes, ++generations_};
}

void ComputeList::remember(KnownTrace other) {
  former_.push_front(std::move(other));
  if (former_.size() > kMostFormerTraces) former_.pop_back();
}

Outcome ComputeList::judge(const Describe& describe) {
  const bool valid = !std::exchange(departed_, false) && trace();
  const bool was_saved = std::exchange(saved_trace_, false);
  const bool was_proven = std::exchange(known_.proven, false);
  if (valid && now_.trace.uses == trace()->uses && now_.trace.frees == trace()->frees) {
    known_.passes = now_.passes;
    known_.proven = true;
    std::iota(now_.places.begin(), now_.places.end(), 0);
    return Outcome::Kept;
  }
  if (was_saved) return Outcome::PassedOver;
  if (!valid) former_.clear();
  const bool is_covered = valid && covered();
  if (is_covered && !stays_short()) {
    known_.proven = true;
    return Outcome::Covered;
  }
  const bool other_passes =
      valid && !known_.passes.empty() && !same_keys(now_.passes, known_.passes);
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
        outcome == Outcome::Covered ? now_.places[i] : static_cast<std::int64_t>(i);
    traced_periods_.push_back(place < 0 ? -1 : period_of[place]);
  }
}

void ComputeList::start_recording() {
  first_handle_ += std::ssize(now_.trace.uses);
  now_ = {};
  index_ = -1;
  lost_ = false;
  ++jumps_;
}

Outcome ComputeList::end_iteration(const Describe& describe) {
  Outcome outcome = Outcome::PassedOver;
  if (!now_.trace.uses.empty()) {
    finish_recording();
    outcome = judge(describe);
    if (is_steady(outcome)) raise_curve();
    if (outcome != Outcome::Covered) short_run_ = {};
  }
  match_periods(outcome);
  const auto& curve = now_.trace.non_model_bytes;
  work_ = std::accumulate(curve.begin(), curve.end(), 0.0);
  start_recording();
  return outcome;
}

void ComputeList::set_trace(std::shared_ptr<const Trace> trace) {
  known_ = {std::move(trace), {}, ++generations_};
  former_.clear();
  now_.trace.frees.clear();
  std::ranges::fill(now_.places, -1);
  departed_ = false;
  ++jumps_;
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
