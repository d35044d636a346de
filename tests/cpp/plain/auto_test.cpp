#include <algorithm>
#include <numeric>

#include <twinmem/placement/detail/planner.h>
#include <twinmem/placement/detail/schedule/room_curve.h>
#include <twinmem/placement/detail/schedule/schedule.h>
#include <twinmem/placement/replay.h>

#include "testing.h"
#include "workloads.h"

using namespace twinmem;
using namespace twinmem::testing;

namespace {

constexpr std::int64_t kGiB = std::int64_t{1} << 30;

/// No update starts before backward ends. The first forward then lasts at least as long as the
/// fetch of all that was not on the device by then.
double floor_seconds(const Trace& trace, const Decoder& model, std::int64_t limit_bytes) {
  const double compute =
      std::accumulate(trace.period_seconds.begin(), trace.period_seconds.end(), 0.0);
  const auto first_gradient =
      std::find_if(trace.uses.begin(), trace.uses.end(),
                   [](const TensorUse& use) { return use.access == Access::Create; });
  const double forward =
      std::accumulate(trace.period_seconds.begin(),
                      trace.period_seconds.begin() + (first_gradient - trace.uses.begin()), 0.0);
  std::int64_t missing = trace.non_model_bytes.back() - limit_bytes;
  for (const TracedTensor& tensor : trace.tensors) missing += tensor.bytes;
  return compute - forward +
         std::max(forward, static_cast<double>(missing) / model.bytes_per_second);
}

/// Lets `auto` plan from another trace than the one that is replayed.
class Misled : public PlacementPolicy {
 public:
  explicit Misled(const Trace& trace) : trace_(std::make_shared<Trace>(trace)) {}
  std::vector<TensorId> evict(const EvictionRequest& request) override {
    return policy_.evict(request);
  }
  Prefetch prefetch(const PlacementContext& context) override { return policy_.prefetch(context); }
  std::int64_t budget_bytes(const PlacementContext& context) override {
    PlacementContext changed = context;
    changed.trace = trace_;
    return policy_.budget_bytes(changed);
  }

 private:
  std::shared_ptr<const Trace> trace_;
  policies::Auto policy_;
};

/// Runs `auto` on 64 frozen tensors of 100 bytes, in any order of use.
struct Loop {
  Loop() {
    for (const TracedTensor& tensor : trace->tensors)
      residency.set_payload(residency.add("t", tensor.kind), tensor.bytes, Place::Host);
    residency.list().set_trace(trace);
  }

  /// Returns how many tensors were fetched on demand.
  int iterate(std::int64_t room_bytes, std::int64_t skip_from = 0, std::int64_t skip_to = 0) {
    int misses = 0;
    peak_bytes = 0;
    for (std::int64_t i = 0; i < std::ssize(trace->uses); ++i) {
      if (i >= skip_from && i < skip_to) continue;
      residency.pin(trace->uses[i].id, Access::Read);
      const detail::Decision& decision =
          planner.decide({.limits = {.capacity_bytes = 9000, .slack_bytes = 9000 - room_bytes}});
      for (const TensorId id : decision.evict) residency.moved(id, Place::Host);
      for (const TensorId id : decision.demand) residency.moved(id, Place::Device);
      for (const TensorId id : decision.prefetch) residency.moved(id, Place::Device);
      misses += static_cast<int>(decision.demand.size());
      peak_bytes = std::max(peak_bytes, residency.device_bytes());
      residency.unpin(trace->uses[i].id);
    }
    residency.end_iteration();
    return misses;
  }

  std::shared_ptr<const Trace> trace = frozen_units(64, {100}, 200, 200, 1);
  detail::Residency residency{0};
  detail::Planner planner{residency, make_policy("auto")};
  std::int64_t peak_bytes = 0;
};

}  // namespace

TEST_CASE("auto hides all the copies of a frozen 7B model in 4 GiB") {
  const auto trace = frozen_units(32, {436'000'000}, 14e-3, 30e-3, 50e9);
  const ReplayResult result = replay(trace, "auto", {.model_data_limit = 4 * kGiB});
  CHECK(result.stall_seconds == 0);
  // Nine units fit, and stay over each of the two turns.
  CHECK(result.move_volume == 2 * 23 * 436'000'000LL);
}

TEST_CASE("auto is near the floor for deferred updates") {
  const auto [model, passes, limit, most_over_floor] =
      GENERATE(table<Decoder, int, std::int64_t, double>({
          {llama_3b(), 1, 24 * kGiB, 1.025},
          {llama_3b(), 4, 24 * kGiB, 1.01},
          {llama_3b(), 1, 12 * kGiB, 1.025},
          {llama_7b(), 1, 78 * kGiB, 1.0001},
      }));
  CAPTURE(passes, limit);
  const auto trace = deferred_training(model, passes);
  const ReplayResult result = replay(trace, "auto", {.memory_limit = limit});
  const double floor = floor_seconds(*trace, model, limit);
  CHECK(result.step_seconds >= 0.999 * floor);
  CHECK(result.step_seconds <= most_over_floor * floor);
  CHECK(result.peak_device_bytes <= limit);
  CHECK(result.move_volume <= lower_bound_bytes(*trace, {.memory_limit = limit}) * 115 / 100);
}

TEST_CASE("write-backs that can wait leave the link to the fetches of the first forward") {
  const auto written_beside_fetches = [](int passes) {
    const auto trace = std::make_shared<Trace>(*deferred_training(llama_3b(), passes));
    // Fast enough to keep up with whatever is ordered.
    trace->d2h_bytes_per_second *= 2;
    const Timeline timeline =
        replay(trace, "auto", {.memory_limit = 24 * kGiB, .timeline = true}).timeline;
    const double last_stall = timeline.stalls.back().end_seconds;
    CHECK(last_stall < 0.4);
    std::int64_t bytes = 0;
    for (const Timeline::Span& copy : timeline.write_backs) {
      if (copy.start_seconds < last_stall) bytes += trace->tensors[copy.id].bytes;
    }
    return bytes;
  };
  // With several passes, gradients push out gigabytes more of state, but not before the first loss.
  CHECK(written_beside_fetches(4) <= written_beside_fetches(1) + kGiB);
}

TEST_CASE("auto stays near the floor when the traced times are wrong or missing") {
  const auto trace = deferred_training(llama_3b(), 1);
  Trace wrong = *trace;
  std::mt19937 random(1);
  for (double& seconds : wrong.period_seconds)
    seconds *= 0.5 + static_cast<double>(random() % 150) / 100;
  if (GENERATE(false, true)) wrong.period_seconds.clear();
  const ReplayResult result =
      replay(trace, std::make_shared<Misled>(wrong), {.memory_limit = 24 * kGiB});
  CHECK(result.step_seconds <= 1.04 * floor_seconds(*trace, llama_3b(), 24 * kGiB));
}

TEST_CASE("a schedule keeps within the room, and auto carries out just that schedule") {
  std::mt19937 random(2);
  for (int round = 0; round < 400; ++round) {
    CAPTURE(round);
    const auto trace = random_trace(random, 3 + round % 12, 3 + round % 41, 9);
    const detail::Gaps gaps(*trace);
    std::int64_t capacity = 2;
    for (int period = 0; period < gaps.period_count; ++period)
      capacity = std::max(capacity, gaps.pinned_bytes[period] + gaps.non_model_bytes[period]);
    capacity += static_cast<std::int64_t>(random() % 25);
    std::vector<std::int64_t> room;
    room.reserve(gaps.non_model_bytes.size());
    for (const std::int64_t bytes : gaps.non_model_bytes) room.push_back(capacity - bytes);
    const detail::Schedule schedule = make_schedule(*trace, gaps, room, detail::Effort::Search);
    const ReplayResult result = replay(trace, "auto", {.memory_limit = capacity, .timeline = true});
    REQUIRE(result.steady);
    for (int period = 0; period < gaps.period_count; ++period) {
      CAPTURE(period);
      REQUIRE(schedule.model_bytes[period] <= room[period]);
      REQUIRE(result.timeline.periods[period].model_bytes == schedule.model_bytes[period]);
    }
  }
}

TEST_CASE("auto catches up after a part of the trace is skipped") {
  const auto [from, to] = GENERATE(table<int, int>({{20, 23}, {20, 50}, {30, 100}}));
  Loop loop;
  loop.iterate(1600);
  CHECK(loop.iterate(1600) == 0);
  // It takes two uses in a row to find the place again.
  CHECK(loop.iterate(1600, from, to) <= 2);
  CHECK(loop.iterate(1600) == 0);
}

TEST_CASE("auto keeps its plan while the room wavers, and plans anew when that changes") {
  Loop loop;
  loop.iterate(3290);
  CHECK(loop.peak_bytes == 3200);
  CHECK(loop.iterate(3310) == 0);
  CHECK(loop.peak_bytes == 3200);
  loop.iterate(4000);
  CHECK(loop.peak_bytes == 4000);
  loop.iterate(1000);
  CHECK(loop.iterate(1000) == 0);
  CHECK(loop.peak_bytes == 1000);
}

TEST_CASE("auto leaves a margin once the room keeps shrinking") {
  Loop loop;
  for (const std::int64_t room : {3400, 3300}) {
    loop.iterate(room);
    CHECK(loop.peak_bytes == room);
  }
  loop.iterate(3200);
  CHECK(loop.peak_bytes == 3100);
}

TEST_CASE("an auto that has served other traces and limits plans as a new one does") {
  const auto used = make_policy("auto");
  for (const int passes : {2, 1}) {
    const auto trace = deferred_training(llama_3b(), passes);
    for (const std::int64_t limit : {24 * kGiB, 23 * kGiB, 22 * kGiB, 22 * kGiB + (kGiB >> 4)}) {
      CHECK(replay(trace, used, {.memory_limit = limit}).move_volume ==
            replay(trace, "auto", {.memory_limit = limit}).move_volume);
    }
  }
}

TEST_CASE("the room curve agrees with a plain list") {
  std::mt19937 random(3);
  for (int count = 1; count < 70; ++count) {
    std::vector<std::int64_t> free(count);
    for (std::int64_t& bytes : free) bytes = 20 + static_cast<std::int64_t>(random() % 40);
    detail::RoomCurve curve(free);
    for (int i = 0; i < 100; ++i) {
      const auto from = static_cast<int>(random() % count);
      const int to = from + static_cast<int>(random() % (count + 1));
      const auto bytes = static_cast<std::int64_t>(random() % 6);
      bool fits = true;
      for (int step = from; step < to; ++step) fits = fits && free[step % count] >= bytes;
      for (int step = from; fits && step < to; ++step) free[step % count] -= bytes;
      REQUIRE(curve.take(from, to, bytes) == fits);
    }
  }
}
