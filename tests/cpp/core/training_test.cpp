#include <algorithm>
#include <numeric>

#include <twinmem/stateful_tensor/detail/base/lock.h>

#include "network.h"

namespace twinmem::testing {
namespace {

constexpr int kLayers = 12;

/// A network under a runtime, with model data limited to `matrices` times its largest tensor.
struct Training {
  explicit Training(double matrices, const char* policy = "auto")
      : limit_bytes(static_cast<std::int64_t>(matrices * Network::kMatrixBytes)),
        runtime(network.model,
                {.device = device, .model_data_limit = limit_bytes, .policy = policy}) {}

  void train(int steps) { network.train(device, steps, &runtime); }

  [[nodiscard]] bool same_as_plain(int steps) const {
    Network plain(kLayers, device.torch_device());
    plain.train(device, steps);
    return network.same_as(plain);
  }

  TestDevice device;
  std::int64_t limit_bytes;
  Network network{kLayers, c10::kCPU};
  Runtime runtime;
};

}  // namespace

TEST_CASE("training under a limit gives the bits of plain LibTorch") {
  const char* policy = GENERATE("auto", "cpu");
  const double matrices = GENERATE(2.0, 5.0, 16.0, 30.0);
  CAPTURE(policy, matrices);
  Training training(matrices, policy);
  training.device.inject_delays(1e-4, 1);
  training.train(4);
  CHECK(training.runtime.last_iteration()->move_volume > 0);
  CHECK(training.same_as_plain(4));
  CHECK(training.runtime.totals().peak_model_bytes <= training.limit_bytes);
}

TEST_CASE("when all fits, training moves each weight once") {
  Training training(3 * kLayers + 1);
  training.train(4);
  CHECK(training.runtime.totals().move_volume == training.network.weight_bytes());
  CHECK(training.runtime.last_iteration()->move_volume == 0);
  CHECK(training.runtime.totals().evictions == 0);
  CHECK(training.runtime.model_bytes(Place::Device) == 3 * training.network.weight_bytes());
}

TEST_CASE("a steady iteration never holds the launching thread") {
  const char* policy = GENERATE("auto", "cpu");
  const double matrices = GENERATE(4.0, 16.0, 100.0);
  CAPTURE(policy, matrices);
  Training training(matrices, policy);
  training.train(4);
  const std::int64_t before = training.device.state()->backend().synchronizations();
  training.train(3);
  CHECK(training.runtime.last_iteration()->steady);
  CHECK(training.device.state()->backend().synchronizations() == before);
}

TEST_CASE("every wait of the launching thread is counted") {
  const Device device("emulated");
  detail::Backend& backend = device.state()->backend();
  emulated(device).set_lagging(true);
  const detail::Lock lock;
  detail::Streams& streams = device.state()->streams();
  streams.synchronize(streams.run_on_cpu([] {}));
  CHECK(backend.synchronizations() == 1);
  detail::Stopwatch stopwatch(streams, detail::Stream::Compute);
  stopwatch.start();
  stopwatch.stop();
  stopwatch.collect(false);
  CHECK(backend.synchronizations() == 1);
  stopwatch.collect(true);
  CHECK(backend.synchronizations() == 2);
  device.synchronize();
  CHECK(backend.synchronizations() > 2);
}

TEST_CASE("a CUDA graph cannot capture a managed tensor, and training goes on afterwards") {
  const Device device("emulated");
  Network network(2, c10::kCPU);
  Runtime runtime(network.model, {.device = device});
  network.train(device, 1, &runtime);
  emulated(device).set_capturing(true);
  CHECK_FAILS(network.backward(device), StateError, "a CUDA graph cannot capture w0");
  CHECK_FAILS(runtime.use(network.weights()), StateError, "a CUDA graph cannot capture");
  emulated(device).set_capturing(false);
  network.train(device, 1, &runtime);
  Network plain(2, c10::kCPU);
  plain.train(device, 2);
  CHECK(network.same_as(plain));
}

TEST_CASE("small tensors move in packs, and keep storages of their own") {
  Training training(12);
  training.train(3);
  const auto trace = training.runtime.trace();
  std::int64_t small_uses = 0;
  std::int64_t pack_uses = 0;
  for (const TensorUse& use : trace->uses) {
    const auto& tensor = trace->tensors[use.id];
    if (tensor.kind != TensorKind::Weight) continue;
    small_uses += tensor.bytes == Network::kWidth * 4 ? 1 : 0;
    pack_uses += contains(tensor.name, " more") ? 1 : 0;
  }
  CHECK(small_uses == 0);
  CHECK(pack_uses > 0);
  for (const auto& [name, weight] : training.network.model.weights) {
    CHECK(weight.storage().nbytes() == weight.nbytes());
    CHECK(reinterpret_cast<std::uintptr_t>(weight.storage().data()) % 64 == 0);
  }
  CHECK(training.same_as_plain(3));
}

TEST_CASE("the statistics add up over directions, kinds and iterations") {
  Training training(5);
  training.train(4);
  const auto sum = [](const auto& bytes) {
    return std::accumulate(bytes.begin(), bytes.end(), std::int64_t{0});
  };
  std::int64_t volume = 0;
  std::int64_t number = 0;
  for (const IterationStats& stats : training.runtime.history()) {
    CHECK(stats.iteration == number++);
    CHECK(sum(stats.h2d_bytes_by_kind) == stats.h2d_bytes);
    CHECK(sum(stats.d2h_bytes_by_kind) == stats.d2h_bytes);
    CHECK(stats.h2d_bytes + stats.d2h_bytes == stats.move_volume);
    CHECK(stats.peak_device_bytes >= stats.peak_model_bytes);
    for (const auto kind : {TensorKind::Weight, TensorKind::Gradient, TensorKind::OptimizerState}) {
      CHECK(stats.d2h_bytes_by_kind.at(static_cast<std::size_t>(kind)) > 0);
    }
    volume += stats.move_volume;
  }
  CHECK(number == 4);
  CHECK(training.runtime.totals().move_volume == volume);
}

TEST_CASE("a loop whose activations do not fit trains inside place_activations") {
  constexpr std::int64_t kRows = 1024;
  constexpr std::int64_t kLimitBytes = 9 * kRows * Network::kWidth * 4;
  const Device device("emulated");
  device.inject_delays(1e-4, 1);
  Network network(kLayers, c10::kCPU);
  Network plain(kLayers, c10::kCPU);
  network.rows = plain.rows = kRows;
  {
    Runtime resident(
        network.model,
        {.device = device, .memory_limit = kLimitBytes, .activations = ActivationMode::Resident});
    CHECK_FAILS(network.backward(device, &resident), std::exception, "is activations");
  }
  Runtime runtime(network.model, {.device = device, .memory_limit = kLimitBytes});
  CHECK_FAILS(network.backward(device), std::exception, "is activations");
  network.train(device, 4, &runtime);
  const IterationStats stats = *runtime.last_iteration();
  CHECK(stats.steady);
  CHECK(stats.peak_activation_bytes > kLimitBytes);
  CHECK(stats.h2d_bytes_by_kind.at(static_cast<std::size_t>(TensorKind::Activation)) > 0);
  CHECK(runtime.totals().peak_device_bytes <= kLimitBytes);
  runtime.close();
  plain.train(device, 4);
  CHECK(network.same_as(plain));
}

TEST_CASE("close gives back plain tensors and all device memory") {
  const Device device("emulated", {.capacity = "1GiB"});
  Network network(kLayers, c10::kCPU);
  Runtime runtime(network.model, {.device = device, .memory_limit = 10 * Network::kMatrixBytes});
  network.train(device, 2, &runtime);
  runtime.close();
  CHECK(runtime.closed());
  CHECK(device.allocated_bytes() == 0);
  CHECK(device.capacity() == 1024 * kMiB);
  CHECK(runtime.totals().evictions > 0);
  CHECK_FAILS(runtime.end_iteration(), StateError, "closed");

  network.train(device, 1);
  Network plain(kLayers, c10::kCPU);
  plain.train(device, 3);
  CHECK(network.same_as(plain));
}

}  // namespace twinmem::testing
