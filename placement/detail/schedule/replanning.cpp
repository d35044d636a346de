#include <algorithm>
#include <thread>
#include <utility>

#include <twinmem/placement/detail/schedule/replanning.h>
#include <twinmem/placement/detail/schedule/trace_parts.h>

namespace twinmem::detail {
namespace {

/// A plan is made anew once some period has this much more room than it was made for.
constexpr std::int64_t kRoomGainDivisor = 32;
/// When the room has shrunk under a plan twice, the next plan leaves a part of it unused. This
/// halves with each time.
constexpr std::int64_t kFirstCautionDivisor = 512;
constexpr std::int64_t kLastCautionDivisor = 32;
/// A search for more uses than the first, or even one plan for more than the second, would be a
/// noticeable pause.
constexpr std::size_t kMostUsesSearchedInline = 2'000;
constexpr std::size_t kMostUsesPlannedInline = 40'000;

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

bool Replanning::update(const PlacementContext& context) {
  const bool begins_again =
      context.compute_index < std::exchange(last_index_, context.compute_index);
  const bool arrives = coming_.valid();
  if (arrives && !begins_again) return false;
  if (arrives) timetable_ = coming_.get();
  const bool search_is_due = provisional_ && begins_again && timetable() != nullptr &&
                             timetable_->gaps->period_of[context.compute_index] == 0;
  const bool due = context.trace != trace_ || context.limits != limits_ || search_is_due;
  return (due && review(context)) || arrives;
}

/// Plans anew only for a change that matters: the trace is a new object whenever one of its
/// measurements moves. Uses that have just replaced others get a quick plan until they come again.
bool Replanning::review(const PlacementContext& context) {
  const std::shared_ptr<const Trace> old = std::exchange(trace_, context.trace);
  const bool new_work = !timetable_ || (old != trace_ && !same_work(*old, *trace_));
  const bool afresh = new_work || context.limits.capacity_bytes != limits_.capacity_bytes ||
                      context.limits.model_data_bytes != limits_.model_data_bytes;
  limits_ = context.limits;
  PlacementLimits on_all = limits_;
  if (has_activations(*trace_)) on_all.model_data_bytes = kNever;
  std::vector<std::int64_t> room;
  for (std::size_t i = 0; i < trace_->uses.size(); ++i) {
    if (trace_->uses[i].adjusts) room.push_back(on_all.room_beside(trace_->non_model_bytes[i]));
  }
  const bool outgrown = afresh || shrunk(room);
  if (afresh) {
    shrinkings_ = 0;
  } else if (outgrown) {
    ++shrinkings_;
  } else if (timetable() == nullptr ||
             (!provisional_ && !grown(room) && same_pace(*old, *trace_))) {
    return false;
  }

  room_ = room;
  if (shrinkings_ >= 2) {
    const std::int64_t divisor =
        std::max(kFirstCautionDivisor >> std::min(shrinkings_ - 2, 16), kLastCautionDivisor);
    for (std::int64_t& bytes : room) bytes -= bytes / divisor;
  }
  const std::size_t uses = trace_->uses.size();
  const auto task = [&](Effort effort) {
    return std::packaged_task<Timetable()>([trace = trace_, room, effort,
                                            gaps = new_work ? nullptr : timetable_->gaps,
                                            model_data_bytes = limits_.model_data_bytes] {
      return Timetable(*trace, gaps ? gaps : std::make_shared<Gaps>(*trace), room, effort,
                       model_data_bytes);
    });
  };
  const bool searches_aside = uses > kMostUsesSearchedInline;
  const bool quick = searches_aside || (new_work && (old || !first_));
  // A trace with no times is planned again anyway, when they arrive.
  provisional_ = quick && !searches_aside && !trace_->period_seconds.empty();
  const bool at_once = !searches_aside || (outgrown && uses <= kMostUsesPlannedInline);
  if (at_once) {
    auto plan = task(quick ? Effort::Quick : Effort::Search);
    plan();
    timetable_ = plan.get_future().get();
  }
  if (searches_aside && (!at_once || timetable() != nullptr)) {
    auto search = task(Effort::Search);
    coming_ = search.get_future();
    // The task owns all that it reads, so nothing ever has to wait for it to end.
    std::thread(std::move(search)).detach();
  }
  return at_once;
}

bool Replanning::shrunk(const std::vector<std::int64_t>& room) const {
  const std::vector<std::int64_t>& planned = timetable_->schedule.model_bytes;
  for (std::size_t period = 0; period < room.size(); ++period) {
    if (room[period] < std::min(room_[period], planned[period])) return true;
  }
  return false;
}

bool Replanning::grown(const std::vector<std::int64_t>& room) const {
  return !std::ranges::equal(room, room_, [](std::int64_t now, std::int64_t then) {
    return now - then <= then / kRoomGainDivisor;
  });
}

}  // namespace twinmem::detail
