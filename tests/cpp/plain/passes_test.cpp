#include <array>
#include <random>

#include <twinmem/placement/detail/planner.h>
#include <twinmem/placement/policies.h>
#include <twinmem/placement/replay.h>
#include <twinmem/tracer/trace_builder.h>
#include <twinmem/tracer/trace_file.h>

#include "testing.h"

using namespace twinmem;
using detail::Outcome;

namespace {

constexpr int kLayers = 24;
constexpr int kExperts = 4;
constexpr std::int64_t kBytes = 1000;

/// Layers with a weight, a gradient and state. Each update runs just before its weight's next use.
class Loop {
 public:
  explicit Loop(std::int64_t room_in_weights,
                std::int64_t most_uses = detail::ComputeList::kDefaultMostUses)
      : books(most_uses), room_bytes_(room_in_weights * kBytes) {
    books.foresight().plan_by_passes();
    books.foresight().set_limits({.all_bytes = room_bytes_});
    for (int i = 0; i < 3 * kLayers; ++i) {
      books.set_payload(books.add("t", TensorKind::Other), i % 3 == 2 ? 2 * kBytes : kBytes,
                        Place::Host);
    }
  }

  /// Gives each layer experts, of which each forward chooses one.
  void add_experts() {
    for (int i = 0; i < kExperts * kLayers; ++i) {
      books.set_payload(books.add("expert", TensorKind::Other), kBytes, Place::Host);
    }
  }
  void time_periods() {
    books.list().find(books.list().generation())->amend([](Trace& trace) {
      for (const TensorUse& use : trace.uses)
        trace.period_seconds.push_back(use.adjusts ? 1e-5 : 0);
    });
  }
  void infer(int passes) {
    for (int i = 0; i < passes; ++i) forward(PassKind::Inference);
  }
  void save() {
    for (int layer = 0; layer < kLayers; ++layer) use({3 * layer + 2}, Access::Read);
  }
  Outcome train(int passes) {
    for (int i = 0; i < passes; ++i) {
      forward(PassKind::Training);
      for (int layer = kLayers - 1; layer >= 0; --layer) {
        if (skipped_[layer]) continue;
        other_bytes_ = batch_bytes * (layer + 1) / kLayers;
        use({3 * layer}, Access::Read);
        use({3 * layer + 1}, Access::Write);
      }
    }
    other_bytes_ = 0;
    call(PassKind::Step);
    pending_ = true;
    books.end_pass();
    return books.end_iteration();
  }

  detail::Residency books;
  std::int64_t moved_bytes = 0;
  /// Fetches of all but experts.
  int on_demand = 0;
  /// The peak of other memory in the next passes, and the odds that one of them skips a layer.
  std::int64_t batch_bytes = 0;
  double skipping = 0;
  /// How often the other memory found no room.
  int squeezed = 0;

 private:
  void call(PassKind kind) {
    if (books.foresight().note_call(kind, "")) {
      books.end_pass();
      books.foresight().begin_pass(kind, "");
    }
  }
  void forward(PassKind kind) {
    call(kind);
    for (int layer = 0; layer < kLayers; ++layer) {
      if (pending_) use({3 * layer, 3 * layer + 1, 3 * layer + 2}, Access::Write);
      skipped_[layer] = std::bernoulli_distribution(skipping)(random_);
      if (skipped_[layer]) continue;
      other_bytes_ = batch_bytes * (layer + 1) / kLayers;
      use({3 * layer}, Access::Read);
      if (books.id_count() == 3 * kLayers) continue;
      use({3 * kLayers + kExperts * layer + static_cast<int>(random_() % kExperts)}, Access::Read);
    }
    pending_ = false;
  }
  void write_back(TensorId id) {
    if (books.entry(id).dirty) moved_bytes += books.entry(id).bytes;
    books.written_back(id);
  }
  void use(std::initializer_list<TensorId> ids, Access access) {
    for (const TensorId id : ids) books.pin(id, access);
    const detail::Decision& decision = planner_.decide({.limits = {.capacity_bytes = room_bytes_}});
    books.foresight().record_adjustment();
    books.foresight().record_non_model(other_bytes_);
    for (const TensorId id : decision.write_back) write_back(id);
    for (const TensorId id : decision.evict) {
      write_back(id);
      books.moved(id, Place::Host);
    }
    for (const auto* fetched : {&decision.demand, &decision.prefetch}) {
      for (const TensorId id : *fetched) {
        moved_bytes += books.entry(id).bytes;
        books.moved(id, Place::Device);
      }
    }
    for (const TensorId id : decision.demand) on_demand += id < 3 * kLayers ? 1 : 0;
    if (books.device_bytes() + other_bytes_ > room_bytes_) ++squeezed;
    if (books.device_bytes() > room_bytes_) FAIL("over the limit");
    for (const TensorId id : ids) books.unpin(id);
  }

  std::int64_t room_bytes_;
  detail::Planner planner_{books, make_policy("auto")};
  std::mt19937 random_{3};
  std::array<bool, kLayers> skipped_{};
  std::int64_t other_bytes_ = 0;
  bool pending_ = false;
};

}  // namespace

TEST_CASE("a random number of passes moves little more than regular loops, and is steady") {
  const std::int64_t room = GENERATE(14, 30, 48, 70);
  const bool generates = GENERATE(false, true);
  const unsigned seed = GENERATE(1, 2);
  CAPTURE(room, generates, seed);
  const auto step = [&](Loop& loop, int passes) {
    loop.moved_bytes = 0;
    loop.infer(generates ? passes : 0);
    return loop.train(generates ? 1 : passes);
  };
  std::vector<std::int64_t> regular;
  for (int passes = 1; passes <= 3; ++passes) {
    Loop loop(room);
    for (int i = 0; i < 6; ++i) step(loop, passes);
    regular.push_back(loop.moved_bytes);
  }
  Loop loop(room);
  std::mt19937 random(seed);
  std::int64_t moved = 0;
  std::int64_t expected = 0;
  int steady = 0;
  for (int i = 0; i < 80; ++i) {
    const int passes = static_cast<int>(random() % 3) + 1;
    const Outcome outcome = step(loop, passes);
    if (i < 20) continue;
    moved += loop.moved_bytes;
    expected += regular[passes - 1];
    steady += detail::is_steady(outcome) ? 1 : 0;
  }
  CHECK(static_cast<double>(moved) <= 1.1 * static_cast<double>(expected));
  CHECK(steady >= 57);
}

TEST_CASE("an evaluation or a save leaves the next step its trace") {
  const bool saves = GENERATE(false, true);
  Loop loop(30);
  for (int i = 0; i < 5; ++i) loop.train(1);
  const auto trace = loop.books.list().trace();
  for (const Outcome expected : {Outcome::PassedOver, Outcome::Kept}) {
    saves ? loop.save() : loop.infer(5);
    CHECK(loop.train(1) == expected);
    CHECK(loop.train(1) == Outcome::Kept);
    CHECK(loop.books.list().trace() == trace);
  }
}

TEST_CASE("a lasting change in the number of passes becomes the trace") {
  const auto [before, after] = GENERATE(std::pair(1, 3), std::pair(3, 1));
  Loop loop(30);
  for (int i = 0; i < 5; ++i) loop.train(before);
  loop.train(after);
  for (int i = 0; i < 5; ++i) loop.train(after);
  CHECK(loop.train(after) == Outcome::Kept);
  CHECK(std::ssize(loop.books.list().trace()->uses) == (3 + 3 * after) * kLayers);
}

TEST_CASE("an early evaluation does not stay in the trace of a loop whose passes vary") {
  Loop loop(30);
  loop.train(1);
  loop.infer(20);
  for (int i = 0; i < 40; ++i) loop.train(2 - i % 2);
  CHECK(std::ssize(loop.books.list().trace()->uses) == (3 + 3 * 2) * kLayers);
}

TEST_CASE("inference gets a plan of its own after a trace that has no marks") {
  Loop loop(12);
  for (int i = 0; i < 3; ++i) loop.train(1);
  auto unmarked = std::make_shared<Trace>(*loop.books.list().trace());
  unmarked->passes.clear();
  loop.books.list().set_trace(unmarked);
  loop.infer(8);
  loop.moved_bytes = 0;
  loop.infer(10);
  CHECK(loop.moved_bytes <= 10 * (kLayers - 10) * kBytes);
}

TEST_CASE("a loop that never ends an iteration is fetched ahead, also past the recording's bound") {
  Loop loop(12, 10 * kLayers);
  loop.infer(4);
  loop.on_demand = 0;
  loop.moved_bytes = 0;
  loop.infer(50);
  CHECK(loop.on_demand == 0);
  CHECK(loop.moved_bytes <= 50 * (kLayers - 10) * kBytes);
  CHECK(loop.train(1) == Outcome::PassedOver);
  CHECK(loop.train(1) == Outcome::Replaced);
}

TEST_CASE("experts that are chosen at random leave the other weights their plan") {
  const bool trains = GENERATE(false, true);
  CAPTURE(trains);
  Loop loop(trains ? 40 : 16);
  loop.add_experts();
  const auto run = [&](int count) {
    for (int i = 0; i < count; ++i) trains ? void(loop.train(1)) : loop.infer(1);
  };
  run(12);
  const std::int64_t generation = loop.books.foresight().guide().generation();
  loop.on_demand = 0;
  run(20);
  CHECK(loop.books.foresight().guide().generation() == generation);
  CHECK(loop.on_demand <= 20 * kLayers / 10);
}

TEST_CASE("layers that are skipped at random leave the others their plan") {
  Loop whole(12);
  whole.infer(12);
  whole.moved_bytes = 0;
  whole.infer(40);
  Loop loop(12);
  loop.skipping = 0.1;
  loop.infer(12);
  loop.moved_bytes = loop.on_demand = 0;
  loop.infer(40);
  CHECK(loop.moved_bytes <= 1.1 * whole.moved_bytes);
  CHECK(loop.on_demand <= 40 * kLayers / 5);
}

TEST_CASE("a model that settles on one path gets a trace of that path") {
  Loop loop(30);
  loop.skipping = 0.2;
  for (int i = 0; i < 10; ++i) loop.train(1);
  CHECK(loop.train(1) == Outcome::Strayed);
  loop.skipping = 0;
  for (int i = 0; i < 2; ++i) loop.train(1);
  CHECK(loop.train(1) == Outcome::Kept);
}

TEST_CASE("the room follows the batch at hand") {
  constexpr std::array<std::int64_t, 3> kBatches = {40 * kBytes, 19 * kBytes, 2 * kBytes};
  const int passes = GENERATE(1, 2);
  const auto step = [&](Loop& loop, std::int64_t batch_bytes) {
    loop.batch_bytes = batch_bytes;
    loop.moved_bytes = 0;
    loop.train(passes);
    return loop.moved_bytes;
  };
  std::array<std::int64_t, 3> regular{};
  for (std::size_t size = 0; size < kBatches.size(); ++size) {
    Loop loop(80);
    for (int i = 0; i < 6; ++i) regular.at(size) = step(loop, kBatches.at(size));
  }
  REQUIRE(regular[2] < regular[0] * 0.7);
  Loop loop(80);
  for (int i = 0; i < 5; ++i) step(loop, kBatches[0]);
  loop.squeezed = 0;
  for (int i = 0; i < 4; ++i) step(loop, kBatches[2]);
  CHECK(step(loop, kBatches[2]) <= 1.1 * regular[2]);

  std::mt19937 random(1);
  std::int64_t moved = 0;
  std::int64_t expected = 0;
  for (int i = 0; i < 60; ++i) {
    const std::size_t size = random() % kBatches.size();
    moved += step(loop, kBatches.at(size));
    expected += regular.at(size);
  }
  // Each change of size costs some moves, but far fewer than one plan for the largest batch would.
  CHECK(moved - expected < (60 * regular[0] - expected) / 2);
  CHECK(loop.squeezed == 0);
}

TEST_CASE("replay moves what a loop of varying passes and batches does") {
  const std::int64_t room = GENERATE(30, 70);
  Loop loop(room);
  constexpr std::array kPasses = {1, 3, 2, 2};
  constexpr std::array kBatches = {16, 4, 16, 8};
  for (int i = 0; i < 64; ++i) {
    if (i == 32) loop.moved_bytes = 0;
    if (i == 12) loop.time_periods();
    loop.batch_bytes = kBatches.at(i % 4) * kBytes - (i < 4 ? 0 : 1);
    if (i < 4) loop.batch_bytes = 16 * kBytes;
    loop.train(kPasses.at(i % 4));
  }
  const auto trace =
      std::make_shared<Trace>(trace_from_json(trace_to_json(*loop.books.list().trace_as_taken())));
  REQUIRE(*trace == *loop.books.list().trace_as_taken());
  REQUIRE(trace->recent.size() == 32);
  const ReplayOptions options{.memory_limit = room * kBytes};
  const std::int64_t replayed = replay(trace, "auto", options).move_volume;
  CHECK(replayed == Approx(loop.moved_bytes / 32.0).margin(1));
  CHECK(lower_bound_bytes(*trace, options) <= replayed);
  CHECK(lower_bound_bytes(*trace, options) > replayed / 2);
}

TEST_CASE("a long trace's plan takes over when the next iteration begins") {
  constexpr int kCount = 50'000;
  TraceBuilder builder;
  for (int i = 0; i < kCount; ++i)
    builder.add_period({.read = {builder.add_tensor("t", kBytes)}, .seconds = 1e-3});
  const auto trace = std::make_shared<Trace>(builder.build());
  detail::Residency books(0);
  for (int i = 0; i < kCount; ++i) {
    books.set_payload(books.add("t", TensorKind::Other), kBytes, Place::Host);
  }
  books.list().set_trace(trace);
  detail::Planner planner(books, make_policy("auto"));
  const auto fetched_ahead = [&] {
    std::size_t count = 0;
    for (TensorId id = 0; id < kCount; ++id) {
      books.pin(id, Access::Read);
      const auto& decision = planner.decide({.limits = {.capacity_bytes = kCount / 2 * kBytes}});
      for (const TensorId each : decision.evict) books.moved(each, Place::Host);
      for (const TensorId each : decision.demand) books.moved(each, Place::Device);
      for (const TensorId each : decision.prefetch) books.moved(each, Place::Device);
      count += decision.prefetch.size();
      books.unpin(id);
    }
    books.end_iteration();
    return count;
  };
  CHECK(fetched_ahead() == 0);
  CHECK(fetched_ahead() > kCount * 0.45);
}
