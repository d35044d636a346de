#include <random>

#include <twinmem/placement/detail/planner.h>
#include <twinmem/placement/policies.h>

#include "testing.h"

using namespace twinmem;
using detail::Outcome;
using detail::PassKind;

namespace {

constexpr int kLayers = 24;
constexpr std::int64_t kBytes = 1000;

/// Layers with a weight, a gradient and state. Each update runs just before its weight's next use.
class Loop {
 public:
  explicit Loop(std::int64_t room_in_weights,
                std::int64_t most_uses = detail::ComputeList::kDefaultMostUses)
      : books(most_uses), room_bytes_(room_in_weights * kBytes) {
    books.foresight().plan_by_passes();
    for (int i = 0; i < 3 * kLayers; ++i) {
      books.set_payload(books.add("t", TensorKind::Other), i % 3 == 2 ? 2 * kBytes : kBytes,
                        Place::Host);
    }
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
        use({3 * layer}, Access::Read);
        use({3 * layer + 1}, Access::Write);
      }
    }
    call(PassKind::Step);
    pending_ = true;
    books.end_pass();
    return books.end_iteration();
  }

  detail::Residency books;
  std::int64_t moved_bytes = 0;
  int on_demand = 0;

 private:
  void call(PassKind kind) {
    if (const auto key = books.foresight().note_call(kind, "")) {
      books.end_pass();
      books.foresight().begin_pass(*key);
    }
  }
  void forward(PassKind kind) {
    call(kind);
    for (int layer = 0; layer < kLayers; ++layer) {
      if (pending_) use({3 * layer, 3 * layer + 1, 3 * layer + 2}, Access::Write);
      use({3 * layer}, Access::Read);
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
    on_demand += static_cast<int>(decision.demand.size());
    if (books.device_bytes() > room_bytes_) FAIL("over the limit");
    for (const TensorId id : ids) books.unpin(id);
  }

  std::int64_t room_bytes_;
  detail::Planner planner_{books, make_policy("auto")};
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
  loop.books.list().set_trace(loop.books.list().trace());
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
