#include <chrono>
#include <thread>

#include <twinmem/tracer/monitor.h>

#include "payloads.h"

namespace twinmem::testing {
namespace {

constexpr std::int64_t kUnit = kMiB / 4;

/// Three tensors of one unit each, used in the order 0 1 2 0 1.
struct ThreeTensors {
  explicit ThreeTensors(const char* policy, const Limits& limits = {})
      : manager(device, policy, limits), tensors(registered_zeros(manager, 3, kUnit)) {}

  /// Returns what was on the device after each use, and the units moved.
  std::string iterate(bool write = true) {
    std::string seen;
    for (const int i : {0, 1, 2, 0, 1}) {
      use(manager, *tensors[i], write);
      seen += resident(tensors) + " ";
    }
    const std::int64_t volume = manager.cpu_gpu_move_volume();
    manager.reset();
    CHECK(manager.last_iteration()->move_volume == volume);
    CHECK(manager.cpu_gpu_move_volume() == 0);
    return seen + "moved " + std::to_string(volume / kUnit);
  }

  TestDevice device;
  StatefulTensorManager manager;
  std::vector<Stateful> tensors;
};

}  // namespace

TEST_CASE("the policy cpu keeps only the tensor in use") {
  ThreeTensors loop("cpu");
  CHECK(loop.iterate() == "0 1 2 0 1 moved 9");
  CHECK(loop.iterate() == "0 1 2 0 1 moved 10");
  CHECK(all_equal(loop.tensors[0]->payload(), 4));
}

TEST_CASE("the policy cuda evicts nothing") {
  ThreeTensors loop("cuda");
  CHECK(loop.iterate() == "0 01 012 012 012 moved 3");
  CHECK(loop.iterate() == "012 012 012 012 012 moved 0");
}

TEST_CASE("the policy auto evicts by next use, into the next iteration") {
  ThreeTensors loop("auto", {.model_data_limit = 2 * kUnit});
  const bool write = GENERATE(true, false);
  for (int i = 0; i < 2; ++i) loop.iterate(write);
  for (int i = 0; i < 3; ++i) {
    // Clean tensors are dropped, which halves the volume.
    const std::string seen = loop.iterate(write);
    CAPTURE(seen);
    CHECK(seen.ends_with(write ? "01 moved 4" : "01 moved 2"));
    CHECK(loop.manager.last_iteration()->steady);
    CHECK(loop.manager.last_iteration()->d2h_bytes == (write ? 2 * kUnit : 0));
  }
  CHECK(loop.manager.totals().peak_model_bytes == 2 * kUnit);
}

TEST_CASE("the policy auto moves nothing when all fits") {
  ThreeTensors loop("auto", {.model_data_limit = 3 * kUnit});
  loop.iterate();
  CHECK(loop.iterate() == "012 012 012 012 012 moved 0");
}

TEST_CASE("the policy auto fetches a tensor before its use") {
  const TestDevice device;
  StatefulTensorManager manager(device, "auto", {.model_data_limit = 8 * kUnit});
  const auto tensors = registered_zeros(manager, 16, kUnit);
  for (int iteration = 0; iteration < 4; ++iteration) {
    int missing = 0;
    for (const Stateful& tensor : tensors) {
      missing += tensor->on_device() ? 0 : 1;
      use(manager, *tensor, false);
    }
    manager.end_iteration();
    if (iteration == 0) CHECK(missing == 16);
    if (iteration >= 2) CHECK(missing * kUnit < manager.last_iteration()->h2d_bytes);
  }
  CHECK(manager.last_iteration()->h2d_bytes >= 8 * kUnit);
  CHECK(manager.last_iteration()->h2d_bytes <= 16 * kUnit);
}

TEST_CASE("warm-up records the compute list, and a departure from it is traced anew") {
  ThreeTensors loop("auto", {.model_data_limit = 2 * kUnit});
  const auto traced_ids = [&] {
    std::string ids;
    const auto trace = loop.manager.trace();
    for (const TensorUse& use : trace->uses) ids += std::to_string(use.id);
    return ids;
  };
  loop.manager.end_iteration();
  CHECK(loop.manager.warmup());
  loop.iterate();
  CHECK_FALSE(loop.manager.warmup());
  CHECK(traced_ids() == "01201");
  for (const bool steady : {false, true}) {
    for (const int i : {2, 1, 0}) use(loop.manager, *loop.tensors[i]);
    loop.manager.end_iteration();
    CHECK(loop.manager.last_iteration()->steady == steady);
  }
  CHECK(traced_ids() == "210");
}

TEST_CASE("a write that was not announced still reaches the host") {
  ThreeTensors loop("cpu");
  StatefulTensor& tensor = *loop.tensors[0];
  tensor.trans_state(TensorState::Compute, true);
  loop.manager.adjust_layout();
  if (GENERATE(false, true)) tensor.trans_state(TensorState::Hold);
  tensor.payload().fill_(7);
  tensor.trans_state(TensorState::Hold);
  loop.manager.adjust_layout();
  CHECK_FALSE(tensor.on_device());
  CHECK(all_equal(tensor.payload(), 7));
}

TEST_CASE("an adjustment that cannot fit changes nothing, and says why") {
  const TestDevice device;
  StatefulTensorManager manager(device, "auto", {.model_data_limit = 2 * kUnit});
  const auto tensors = registered_zeros(manager, 4, kUnit);
  use(manager, *tensors[3]);
  for (const int i : {0, 1, 2}) tensors[i]->trans_state(TensorState::Compute);
  for (const char* part : {"768.00 KiB", "model_data_limit is 512.00 KiB", "t0", "t2"}) {
    CHECK_FAILS(manager.adjust_layout(), OutOfMemoryError, part);
  }
  CHECK(resident(tensors) == "3");
  CHECK(manager.cpu_gpu_move_volume() == kUnit);

  tensors[2]->trans_state(TensorState::Hold);
  manager.adjust_layout();
  CHECK(resident(tensors) == "01");
}

TEST_CASE("too little host memory for an eviction changes nothing") {
  const TestDevice device;
  StatefulTensorManager manager(device, "cpu", {.host_limit = kUnit});
  const std::vector tensors = {registered(manager, device_values(device, kUnit, 1)),
                               registered(manager, device_values(device, kUnit, 2))};
  CHECK_FAILS(manager.adjust_layout(), HostMemoryError, "host_limit is 256.00 KiB");
  CHECK(resident(tensors) == "01");
  CHECK(manager.cpu_gpu_move_volume() == 0);
  CHECK(all_equal(tensors[1]->payload(), 2));
}

TEST_CASE("an unknown policy or device is refused") {
  CHECK_FAILS(StatefulTensorManager("emulated", "fastest"), InvalidArgumentError, "\"fastest\"");
  CHECK_FAILS(Device("tpu"), InvalidArgumentError, "\"tpu\"");
  CHECK_FAILS(Device("cuda:4096"), DeviceError, "\"cuda:4096\"");
}

TEST_CASE("a tensor is registered once, with one manager") {
  const TestDevice device;
  StatefulTensorManager first(device);
  StatefulTensorManager second(device);
  const Stateful tensor = registered(first, host_values(kUnit), "w");
  CHECK(first.register_tensor(tensor) == 0);
  CHECK(first.ledger().bytes(Place::Host) == kUnit);
  CHECK_FAILS(second.register_tensor(tensor), StateError, "another manager");
  CHECK_FAILS(second.unregister_tensor(tensor), StateError, "not registered");

  use(first, *tensor);
  first.unregister_tensor(tensor);
  second.register_tensor(tensor);
  CHECK(first.ledger().bytes(Place::Device) == 0);
  CHECK(second.ledger().bytes(Place::Device) == kUnit);
  CHECK(all_equal(tensor->payload(), 2));
}

TEST_CASE("tensors keep their values when their manager goes") {
  auto loop = std::make_unique<ThreeTensors>("cpu");
  loop->iterate();
  const auto tensors = loop->tensors;
  loop.reset();
  CHECK(resident(tensors) == "1");
  CHECK(all_equal(tensors[0]->payload(), 2));
  CHECK(all_equal(tensors[1]->payload(), 2));
  CHECK(all_equal(tensors[2]->payload(), 1));
}

TEST_CASE("threads may share a manager") {
  const TestDevice device;
  device.inject_delays(1e-4);
  StatefulTensorManager manager(device, "auto", {.model_data_limit = 3 * 4096});
  const auto tensors = registered_zeros(manager, 6, 4096);
  {
    std::vector<std::jthread> threads;
    threads.reserve(3);
    for (int own = 0; own < 3; ++own) {
      threads.emplace_back([&, own] {
        for (int i = 0; i < 40; ++i) use(manager, *tensors[2 * own + i % 2]);
      });
    }
  }
  for (const Stateful& tensor : tensors) CHECK(all_equal(tensor->payload(), 20));
}

TEST_CASE("the collector splits each period of warm-up into model and non-model data") {
  using Bytes = std::vector<std::int64_t>;
  const TestDevice device;
  const std::int64_t base = device.allocated_bytes();
  StatefulTensorManager manager(device, "cuda");
  const auto tensors = registered_zeros(manager, 3, kUnit);
  const Bytes activations = {2 * kUnit, 0, kUnit};
  for (int iteration = 0; iteration < 2; ++iteration) {
    for (int i = 0; i < 3; ++i) {
      use(manager, *tensors[i]);
      device_values(device, activations[i]);
    }
    manager.end_iteration();
  }
  const MemoryStats stats = manager.memory_stats();
  CHECK(stats.model_data_list() == Bytes{kUnit, 2 * kUnit, 3 * kUnit});
  CHECK(stats.non_model_data_list() == Bytes{base + 2 * kUnit, base, base + kUnit});
  CHECK(stats.overall_list() == Bytes{base + 3 * kUnit, base + 2 * kUnit, base + 4 * kUnit});
  CHECK(stats.margin_bytes() == device.capacity() - base - 4 * kUnit);
  CHECK(stats.model_data_list(Place::Host) == Bytes{2 * kUnit, kUnit, 0});
  CHECK(stats.non_model_data_list(Place::Host).at(0) > 0);
  CHECK(manager.last_iteration()->peak_device_bytes == base + 5 * kUnit);
}

TEST_CASE("the budget follows the traced non-model data, period by period") {
  const Device device("emulated", {.capacity = 8 * kUnit});
  StatefulTensorManager manager(device);
  const auto tensors = registered_zeros(manager, 6, kUnit);
  for (int iteration = 0; iteration < 3; ++iteration) {
    for (const int i : {0, 1, 2, 3, 4, 5, 5, 4, 3, 2, 1, 0}) {
      tensors[i]->trans_state(TensorState::Compute);
      manager.adjust_layout();
      // The room is there before the allocation asks for it.
      if (i == 5 && iteration > 0) CHECK(manager.model_bytes(Place::Device) <= 2 * kUnit);
      if (i == 5) device_values(device, 6 * kUnit);
      tensors[i]->trans_state(TensorState::Hold);
    }
    manager.end_iteration();
  }
  CHECK(manager.last_iteration()->peak_model_bytes == 6 * kUnit);
  CHECK(manager.totals().peak_device_bytes <= 8 * kUnit);
}

TEST_CASE("the synchronous monitor gives the exact peak") {
  const TestDevice device;
  const std::int64_t base = device.allocated_bytes();
  SyncMemoryMonitor monitor(device);
  CHECK_FAILS(monitor.finish(), StateError, "not running");
  for (const std::int64_t bytes : {2 * kUnit, kUnit}) {
    monitor.start();
    CHECK_FAILS(monitor.start(), StateError, "already running");
    device_values(device, bytes);
    CHECK(monitor.finish() == base + bytes);
  }
  CHECK(monitor.samples() == std::vector{base + 2 * kUnit, base + kUnit});
  CHECK(monitor.time_stamps().size() == 2);
  monitor.clear();
  CHECK(monitor.to_json() == R"({"samples":[],"time_stamps":[],"version":1})");
}

TEST_CASE("the sampling monitor sees a peak that lasts") {
  const TestDevice device;
  const std::int64_t peak = device.allocated_bytes() + kUnit;
  SamplingMemoryMonitor monitor(device, 1e-4);
  // A busy machine may keep the thread from running, so the peak lasts longer at each try.
  for (int tries = 0; tries < 14; ++tries) {
    monitor.start();
    {
      const at::Tensor held = device_values(device, kUnit);
      std::this_thread::sleep_for(std::chrono::milliseconds(1 << tries));
    }
    if (monitor.finish() == peak) break;
  }
  CHECK(monitor.samples().back() == peak);
  CHECK_FAILS(SamplingMemoryMonitor(device, 0), InvalidArgumentError, "interval");
}

}  // namespace twinmem::testing
