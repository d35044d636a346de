// Random calls on a manager, beside a model of what each tensor must hold. A seed repeats a run.
#include <random>

#include "payloads.h"

namespace twinmem::testing {
namespace {

constexpr int kTensorCount = 10;
constexpr std::int64_t kStepBytes = 512;
constexpr std::int64_t kLimitBytes = 12 * kStepBytes;

class RandomRun {
 public:
  RandomRun(const char* policy, int seed)
      : manager_(device_, policy, {.model_data_limit = kLimitBytes}), random_(seed) {
    device_.inject_delays(2e-4, seed);
    for (Slot& slot : slots_) {
      slot.tensor = registered(manager_, {});
      reset_payload(slot, false);
    }
  }

  void step() {
    Slot& slot = slots_.at(below(kTensorCount));
    const Snapshot before = snapshot();
    const int operation = below(11);
    CAPTURE(operation);
    try {
      if (operation == 0) {
        run_usual_iterations();
      } else if (operation <= 3) {
        compute();
      } else if (slot.tensor->state() == TensorState::Free) {
        refill(slot);
      } else {
        change(slot, operation);
      }
    } catch (const OutOfMemoryError&) {
      REQUIRE(operation != 0);
      REQUIRE(snapshot() == before);
    }
    check_books();
  }

  void check_values() const {
    for (const Slot& slot : slots_) {
      if (slot.bytes > 0) REQUIRE(all_equal(slot.tensor->payload(), slot.value));
    }
  }

  [[nodiscard]] IterationStats totals() const { return manager_.totals(); }

 private:
  struct Slot {
    Stateful tensor;
    double value = 0;
    std::int64_t bytes = 0;
  };
  /// Each tensor's bytes on the device, then the bytes moved up and down.
  using Snapshot = std::vector<std::int64_t>;

  int below(int bound) { return static_cast<int>(random_() % bound); }

  [[nodiscard]] Snapshot snapshot() const {
    Snapshot now;
    for (const Slot& slot : slots_) now.push_back(slot.tensor->on_device() ? slot.bytes : 0);
    now.insert(now.end(), {totals().h2d_bytes, totals().d2h_bytes});
    return now;
  }

  void reset_payload(Slot& slot, bool on_device) {
    const std::int64_t bytes = kStepBytes * (1 + below(6));
    const double value = below(1000);
    slot.tensor->payload_reset(on_device ? device_values(device_, bytes, value)
                                         : host_values(bytes, value));
    slot.bytes = bytes;
    slot.value = value;
  }

  void refill(Slot& slot) {
    Slot& giver = slots_.at(below(kTensorCount));
    if (giver.bytes == 0 || below(2) == 0) {
      reset_payload(slot, below(2) == 0);
      return;
    }
    slot.tensor->payload_relay(*giver.tensor);
    slot.value = giver.value;
    slot.bytes = std::exchange(giver.bytes, 0);
  }

  void change(Slot& slot, int operation) {
    StatefulTensor& tensor = *slot.tensor;
    if (operation == 4) {
      slot.value = below(1000);
      tensor.payload_copy(host_values(slot.bytes, slot.value));
    } else if (operation == 5) {
      reset_payload(slot, below(2) == 0);
    } else if (operation == 6) {
      tensor.set_null();
      slot.bytes = 0;
    } else if (operation == 7) {
      const bool up = below(2) == 0;
      tensor.move_to(up ? Place::Device : Place::Host);
      REQUIRE(tensor.on_device() == up);
    } else if (operation == 8) {
      manager_.unregister_tensor(slot.tensor);
      manager_.register_tensor(slot.tensor);
    } else if (operation == 9) {
      tensor.payload().add_(1);
      slot.value += 1;
    } else {
      REQUIRE(all_equal(tensor.payload(), slot.value));
    }
  }

  /// Uses up to four tensors at once, which may be more than fits.
  void compute() {
    std::vector<std::pair<Slot*, bool>> uses;
    std::int64_t needed = 0;
    for (int i = below(4); i >= 0; --i) {
      Slot& slot = slots_.at(below(kTensorCount));
      if (slot.bytes == 0 || slot.tensor->state() == TensorState::Compute) continue;
      uses.emplace_back(&slot, below(2) == 0);
      slot.tensor->trans_state(TensorState::Compute, !uses.back().second);
      needed += slot.bytes;
    }
    if (needed > kLimitBytes) {
      const Snapshot before = snapshot();
      REQUIRE_THROWS_AS(manager_.adjust_layout(), OutOfMemoryError);
      REQUIRE(snapshot() == before);
    } else {
      adjust();
    }
    for (const auto& [slot, write] : uses) {
      if (needed <= kLimitBytes) touch(*slot, write);
      slot->tensor->trans_state(below(2) == 0 ? TensorState::HoldAfterFwd
                                              : TensorState::HoldAfterBwd);
    }
  }

  /// Repeats one order, so that the policy prefetches, and stops in the middle of it.
  void run_usual_iterations() {
    manager_.end_iteration();
    for (int turn = 0, turns = 2 * kTensorCount + below(kTensorCount); turn < turns; ++turn) {
      const int position = turn % kTensorCount;
      if (turn > 0 && position == 0) manager_.end_iteration();
      Slot& slot = slots_.at(position);
      if (slot.bytes == 0) continue;
      slot.tensor->trans_state(TensorState::Compute, position % 2 == 0);
      adjust();
      touch(slot, position % 2 != 0);
      slot.tensor->trans_state(TensorState::Hold);
    }
  }

  /// Checks that exactly the bytes which arrive are counted.
  void adjust() {
    const Snapshot before = snapshot();
    manager_.adjust_layout();
    const Snapshot after = snapshot();
    std::int64_t arrived = 0;
    for (int i = 0; i < kTensorCount; ++i) {
      arrived += std::max<std::int64_t>(after[i] - before[i], 0);
    }
    REQUIRE(after[kTensorCount] - before[kTensorCount] == arrived);
  }

  static void touch(Slot& slot, bool write) {
    REQUIRE(slot.tensor->on_device());
    if (!write) return;
    slot.tensor->payload().add_(1);
    slot.value += 1;
  }

  void check_books() const {
    Ledger expected;
    for (const Slot& slot : slots_) {
      expected.add(slot.tensor->on_device() ? Place::Device : Place::Host, slot.tensor->state(),
                   slot.bytes);
    }
    for (const Place place : {Place::Host, Place::Device}) {
      REQUIRE(manager_.ledger().bytes(place) == expected.bytes(place));
      REQUIRE(manager_.model_bytes(place) == expected.bytes(place));
    }
    REQUIRE(device_.allocated_bytes() - base_bytes_ == expected.bytes(Place::Device));
    REQUIRE(totals().peak_model_bytes <= kLimitBytes);
  }

  TestDevice device_;
  std::int64_t base_bytes_ = device_.allocated_bytes();
  StatefulTensorManager manager_;
  std::mt19937 random_;
  std::array<Slot, kTensorCount> slots_;
};

}  // namespace

TEST_CASE("random operations under delays keep the values, the books and the limit") {
  const char* policy = GENERATE("auto", "cpu");
  const int seed = GENERATE(range(0, 8));
  CAPTURE(policy, seed);
  RandomRun run(policy, seed);
  for (int step = 0; step < 150; ++step) {
    CAPTURE(step);
    run.step();
    // Reading waits for copies, so doing it at every step would hide races.
    if (step % 50 == 49) run.check_values();
  }
  CHECK(run.totals().d2h_bytes > 0);
}

}  // namespace twinmem::testing
