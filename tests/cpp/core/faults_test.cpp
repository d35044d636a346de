// Each test fails the Nth operation of one kind on the emulated device, for every N.
#include <functional>
#include <utility>

#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

#include "network.h"
#include "payloads.h"

namespace twinmem::testing {
namespace {

using Fault = detail::EmulatedBackend::Fault;

/// Large enough for a pinning of its own.
constexpr std::int64_t kBytes = kMiB / 4;

/// Calls `run(device, nth)` for nth = 1, 2, ... until it returns that no such operation came, and
/// returns how many did.
int sweep(const std::function<bool(const Device&, int)>& run) {
  for (int nth = 1;; ++nth) {
    CAPTURE(nth);
    const Device device("emulated");
    const bool came = run(device, nth);
    REQUIRE(device.allocated_bytes() == 0);
    if (!came) return nth - 1;
  }
}

/// Turns the fault off, and returns whether it had come.
bool mend(const Device& device) {
  const bool came = emulated(device).fault_happened();
  emulated(device).inject_fault(Fault::Allocate, 0);
  return came;
}

/// Copies ahead only what it is told to.
struct Scripted final : PlacementPolicy {
  std::vector<TensorId> evict(const EvictionRequest& request) override {
    return request.candidates.take(request.needed_bytes);
  }
  Prefetch prefetch(const PlacementContext& /*context*/) override {
    return std::exchange(next, {});
  }

  Prefetch next;
};

/// Leaves nothing on the device but what is in use.
struct EvictAll final : PlacementPolicy {
  std::vector<TensorId> evict(const EvictionRequest& request) override {
    return request.candidates.take(kNever);
  }
  std::int64_t budget_bytes(const PlacementContext& context) override {
    return context.model_bytes - context.held_bytes + context.demand_bytes;
  }
  [[nodiscard]] bool places_activations() const override { return true; }
};

}  // namespace

TEST_CASE("a manager loses nothing to a refused allocation, pinning or copy") {
  const Fault fault = GENERATE(Fault::Allocate, Fault::Pin, Fault::Copy);
  const bool lasting = GENERATE(false, true);
  CAPTURE(fault, lasting);
  const int count = sweep([&](const Device& device, int nth) {
    StatefulTensorManager manager(device, "auto", {.model_data_limit = 4 * kBytes});
    const auto tensors = registered_zeros(manager, 6, kBytes);
    std::array<int, 6> values{};
    // Returns how many uses failed. The others go on, so that a lasting fault meets every state.
    const auto iterate = [&] {
      int failures = 0;
      for (int i = 0; i < 6; ++i) {
        try {
          use(manager, *tensors[i], i % 3 != 0);
          values.at(i) += i % 3 != 0 ? 1 : 0;
        } catch (const Error& error) {
          REQUIRE(contains(error.what(), "injected fault"));
          tensors[i]->trans_state(TensorState::Hold);
          ++failures;
        }
        const Ledger ledger = manager.ledger();
        REQUIRE(ledger.bytes(Place::Device) + ledger.bytes(Place::Host) == 6 * kBytes);
        REQUIRE(ledger.bytes(Place::Device) == manager.model_bytes(Place::Device));
        REQUIRE(ledger.bytes(Place::Device) == device.allocated_bytes());
      }
      manager.end_iteration();
      return failures;
    };
    emulated(device).inject_fault(fault, nth, lasting);
    const int failures = iterate() + iterate() + iterate();
    const bool came = mend(device);
    // Memory that is not pinned is only slower.
    if (fault == Fault::Pin) REQUIRE(failures == 0);
    if (!lasting) REQUIRE(failures <= 1);
    REQUIRE(iterate() == 0);
    for (int i = 0; i < 6; ++i) REQUIRE(all_equal(tensors[i]->payload(), values.at(i)));
    REQUIRE(manager.totals().peak_model_bytes <= 4 * kBytes);
    return came;
  });
  CHECK(count >= 4);
}

TEST_CASE("training goes on to the same bits after a refused allocation, pinning or copy") {
  constexpr int kLayers = 3;
  constexpr int kSteps = 3;
  const Fault fault = GENERATE(Fault::Allocate, Fault::Pin, Fault::Copy);
  const bool lasting = GENERATE(false, true);
  const bool evicts_activations = GENERATE(false, true);
  CAPTURE(fault, lasting, evicts_activations);
  Network plain(kLayers, c10::kCPU);
  plain.train("emulated", kSteps);

  const int count = sweep([&](const Device& device, int nth) {
    bool came = false;
    const auto with_retry = [&](const std::function<void()>& call) {
      try {
        call();
      } catch (const std::exception& error) {
        CAPTURE(error.what());
        REQUIRE(contains(error.what(), "injected fault"));
        came = mend(device);
        call();
      }
    };
    Network network(kLayers, c10::kCPU);
    std::optional<Runtime> runtime;
    emulated(device).inject_fault(fault, nth, lasting);
    with_retry([&] {
      ManageOptions options{
          .device = device, .model_data_limit = 4 * Network::kMatrixBytes, .host_limit = kMiB};
      if (evicts_activations) options.policy = std::make_shared<EvictAll>();
      runtime.emplace(network.model, options);
    });
    if (evicts_activations) runtime->core().stress_activations();
    for (int step = 0; step < kSteps; ++step) {
      with_retry([&] { network.backward(device, &*runtime); });
      with_retry([&] { runtime->step(network); });
      REQUIRE(runtime->model_bytes(Place::Device) <= device.allocated_bytes());
    }
    const auto kind = static_cast<std::size_t>(TensorKind::Activation);
    REQUIRE((runtime->totals().h2d_bytes_by_kind.at(kind) > 0) == evicts_activations);
    with_retry([&] { runtime->close(); });
    came = mend(device) || came;
    REQUIRE(network.same_as(plain));
    return came;
  });
  CHECK(count >= 6);
}

TEST_CASE("the race checker notices any one wait that is left out") {
  // The script passes each place where a stream waits, at a moment when no other wait covers it.
  const auto script = [](StatefulTensorManager& manager, Scripted& policy, StatefulTensor& tensor) {
    const auto order = [&](std::vector<TensorId>& list) {
      list.push_back(0);
      manager.adjust_layout();
    };
    use(manager, tensor);           // A fetch waits for the allocation, and the use for the fetch.
    order(policy.next.write_back);  // A write-back waits for the write.
    use(manager, tensor);           // The next write waits for the write-back.
    tensor.move_to(Place::Host);    // So does freeing the device copy.
    order(policy.next.fetch);
    tensor.move_to(Place::Host);  // Freeing waits for a fetch that nothing has used.
    use(manager, tensor);
    const at::Tensor kept = tensor.payload();
    order(policy.next.write_back);
    tensor.set_null();  // Memory that the user keeps waits too.
    const detail::Lock lock;
    emulated(manager.device()).note_compute_access(kept.const_data_ptr(), kBytes, true);
  };
  const int count = sweep([&](const Device& device, int nth) {
    const auto policy = std::make_shared<Scripted>();
    StatefulTensorManager manager(device, policy);
    const Stateful tensor = registered(manager, host_values(kBytes));
    emulated(device).inject_fault(Fault::Wait, nth);
    const std::string error = error_of<DeviceError>([&] { script(manager, *policy, *tensor); });
    const bool came = mend(device);
    CAPTURE(error);
    REQUIRE(contains(error, "race on the emulated device") == came);
    device.synchronize();
    return came;
  });
  CHECK(count == 12);
}

TEST_CASE("prefetches that find no memory are made at the next adjustment") {
  const Device device("emulated");
  const auto policy = std::make_shared<Scripted>();
  StatefulTensorManager manager(device, policy);
  const auto tensors = registered_zeros(manager, 3, kBytes);
  use(manager, *tensors[0]);
  policy->next.fetch = {1, 2};
  emulated(device).inject_fault(Fault::Allocate, 1, true);
  use(manager, *tensors[0]);
  REQUIRE(mend(device));
  CHECK(resident(tensors) == "0");
  use(manager, *tensors[0]);
  CHECK(resident(tensors) == "012");
}

TEST_CASE("the race checker notices the CPU reading a copy that it did not wait for") {
  const Device device("emulated");
  const detail::Lock lock;
  detail::Backend& backend = device.state()->backend();
  detail::Streams& streams = device.state()->streams();
  const detail::DeviceMemory memory = backend.allocate(64);
  std::array<char, 64> host{};
  const auto fence = streams.copy(detail::Stream::ToHost, host.data(), memory.data.get(), 64);
  CHECK_FAILS(backend.note_cpu_access(host.data() + 8, 8, false), DeviceError, "race");
  streams.synchronize(fence);
  CHECK_NOTHROW(backend.note_cpu_access(host.data(), 64, true));

  const detail::Event event = backend.create_event(false);
  CHECK_FAILS(backend.wait(detail::Stream::Compute, event), DeviceError, "before it was recorded");
  backend.destroy_event(event);
}

}  // namespace twinmem::testing
