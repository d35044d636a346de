#include <filesystem>
#include <fstream>

#include <twinmem/runtime/adam.h>
#include <twinmem/runtime/detail/optim/cpu_share_search.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/host/cores.h>
#include <twinmem/tracer/detail/period_timer.h>

#include "network.h"
#include "payloads.h"

namespace twinmem::testing {
namespace {

using Fault = detail::EmulatedBackend::Fault;

constexpr int kLayers = 2;
/// Room for a matrix with its gradient and state, and for a matrix with its gradient alone.
constexpr std::int64_t kStreaming = 6 * Network::kMatrixBytes;
constexpr std::int64_t kSlicing = 3 * Network::kMatrixBytes;

struct Training {
  Training(c10::Device device, double cpu_share)
      : network(kLayers, device),
        optimizer({{.params = weights(), .lr = 0.01}},
                  {.max_grad_norm = 0.01, .cpu_share = cpu_share}) {}

  [[nodiscard]] std::vector<at::Tensor> weights() const { return network.weights(); }

  void train(const Device& device, int steps, Runtime* runtime = nullptr) {
    for (int i = 0; i < steps; ++i) {
      network.backward(device);
      runtime != nullptr ? runtime->step(optimizer) : optimizer.step();
    }
  }

  bool same_as(Training& other) {
    const auto same = [](const at::Tensor& a, const at::Tensor& b) {
      return a.detach().cpu().equal(b.detach().cpu());
    };
    for (std::size_t i = 0; i < weights().size(); ++i) {
      if (!same(weights()[i], other.weights()[i])) return false;
      const optim::AdamState mine = optimizer.state(weights()[i]);
      const optim::AdamState theirs = other.optimizer.state(other.weights()[i]);
      if (mine.step != theirs.step || !same(mine.exp_avg, theirs.exp_avg) ||
          !same(mine.exp_avg_sq, theirs.exp_avg_sq)) {
        return false;
      }
    }
    return true;
  }

  Network network;
  optim::AdamW optimizer;
};

/// A machine on which the link and the CPU work side by side for as long as the longer needs.
detail::CpuShareSearch search_on(double link_seconds, double measured_cpu_seconds,
                                 double true_cpu_seconds) {
  constexpr double kForward = 0.1;
  constexpr double kBackward = 0.3;
  detail::CpuShareSearch search;
  for (int trial = 0; trial < 6 && !search.finished(); ++trial) {
    const double updates = std::max(
        {kForward, link_seconds * (1 - search.share()), true_cpu_seconds * search.share()});
    search.record(
        {kBackward + updates, updates, updates - kForward, link_seconds, measured_cpu_seconds});
  }
  REQUIRE(search.finished());
  return search;
}

}  // namespace

TEST_CASE("AdamW gives the same bits on every path, and a steady iteration never synchronises") {
  const std::int64_t limit = GENERATE(kMiB, kStreaming, kSlicing);
  const double cpu_share = GENERATE(0.0, 0.4, 1.0);
  CAPTURE(limit, cpu_share);
  const TestDevice device;
  Training plain(device.torch_device(), 0);
  plain.train(device, 7);

  Training managed(c10::kCPU, cpu_share);
  Runtime runtime(managed.network.model, {.device = device, .model_data_limit = limit});
  device.inject_delays(1e-4, limit);
  managed.train(device, 5, &runtime);
  const std::int64_t before = device.state()->backend().synchronizations();
  managed.train(device, 2, &runtime);
  CHECK(device.state()->backend().synchronizations() == before);
  CHECK(runtime.last_iteration()->steady);
  CHECK((runtime.last_iteration()->move_volume == 0) == (limit == kMiB && cpu_share == 0));
  CHECK(runtime.totals().peak_model_bytes <= limit);
  CHECK(managed.same_as(plain));
}

TEST_CASE("an optimizer that is destroyed runs its queued updates first") {
  const TestDevice device;
  Training plain(device.torch_device(), 0);
  plain.train(device, 1);
  std::optional<Training> managed(std::in_place, c10::kCPU, 0);
  Runtime runtime(managed->network.model, {.device = device});
  managed->train(device, 1, &runtime);
  const at::Tensor weight = managed->weights()[0];
  managed.reset();
  CHECK(weight.detach().cpu().equal(plain.weights()[0].detach().cpu()));
}

TEST_CASE("AdamW goes on to the same bits after a refused allocation or copy") {
  constexpr int kSteps = 2;
  const Fault fault = GENERATE(Fault::Allocate, Fault::Copy);
  const auto [limit, cpu_share] =
      GENERATE(table<std::int64_t, double>({{kStreaming, 0}, {kSlicing, 0}, {kStreaming, 1}}));
  Training plain(c10::kCPU, 0);
  plain.train("emulated", kSteps);

  int nth = 0;
  for (bool came = true; came;) {
    // Slices repeat the same few copies, so some of them stand for all.
    nth += limit == kSlicing && nth > 24 ? 11 : 1;
    CAPTURE(fault, limit, cpu_share, nth);
    const Device device("emulated");
    Training managed(c10::kCPU, cpu_share);
    Runtime runtime(managed.network.model,
                    {.device = device, .model_data_limit = limit, .host_limit = kMiB});
    const auto with_retry = [](const std::function<void()>& call) {
      try {
        call();
      } catch (const std::exception& error) {
        CAPTURE(error.what());
        REQUIRE(contains(error.what(), "injected fault"));
        call();
      }
    };
    emulated(device).inject_fault(fault, nth);
    for (int step = 0; step < kSteps; ++step) {
      with_retry([&] { managed.network.backward(device); });
      with_retry([&] { runtime.step(managed.optimizer); });
    }
    with_retry([&] { runtime.close(); });
    came = emulated(device).fault_happened();
    REQUIRE(managed.same_as(plain));
  }
  CHECK(nth > 4);
}

TEST_CASE("the search for the CPU's share ends near the balance of the link and the CPU") {
  // Nothing stalls.
  CHECK(search_on(0.1, 0.8, 0.8).share() == 0);
  // Beside the link, the CPU keeps all of its measured rate, most of it or half.
  for (const double cpu_seconds : {0.8, 1.1, 1.6}) {
    CHECK(search_on(0.4, 0.8, cpu_seconds).share() ==
          Approx(0.4 / (0.4 + cpu_seconds)).epsilon(0.1));
  }
  CHECK(search_on(0.4, 0.8, 100).share() == 0);
}

TEST_CASE("the search leaves out the shares that could gain under 3% of a step") {
  detail::CpuShareSearch search;
  search.record({1.92, 0.573, 0.059, 1.245, 1.53});
  CHECK(search.share() == Approx(0.059 / 1.245));
  search.record({1.93, 0.58, 0.07, 1.245, 1.53});
  CHECK(search.finished());
  CHECK(search.share() == 0);
}

TEST_CASE("where steps cannot be compared, the share that the rates gave stays") {
  const bool tried = GENERATE(false, true);
  detail::CpuShareSearch search;
  search.record({1.0, 0.7, 0.6, 0.7, 0.7});
  const double guess = search.share();
  if (tried) search.record({0.7, 0.4, 0.3, 0.7, 0.7});
  REQUIRE(guess > 0);
  REQUIRE((search.share() != guess) == tried);
  search.trust_rates();
  CHECK(search.finished());
  CHECK(search.share() == guess);
}

TEST_CASE("a trace's times are settled only once those of a steady iteration have arrived") {
  const Device device("emulated");
  const detail::Lock lock;
  detail::ComputeList list;
  detail::PeriodTimer timer(device.state()->streams(), list);
  const auto settled_after = [&](TensorId used) {
    list.end_use(list.begin_use(used, Access::Read));
    list.record_adjustment();
    timer.start();
    timer.end_iteration(list.end_iteration([](Trace& trace) { trace.tensors.resize(2); }));
    return timer.settled();
  };
  CHECK_FALSE(settled_after(0));
  CHECK(settled_after(0));
  emulated(device).set_lagging(true);
  CHECK_FALSE(settled_after(1));
  CHECK_FALSE(settled_after(1));
  CHECK(list.trace()->period_seconds.empty());
  emulated(device).set_lagging(false);
  CHECK(settled_after(1));
  CHECK(list.trace()->period_seconds.size() == 1);
}

TEST_CASE("a container's CPU quota limits the cores in use") {
  namespace fs = std::filesystem;
  std::string folder = (fs::temp_directory_path() / "twinmem-quota-XXXXXX").string();
  const fs::path root = mkdtemp(folder.data());
  const auto put = [&](const char* path, const char* text) {
    fs::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  };
  const int all = detail::usable_core_count(root);
  put("proc/self/cgroup", "0::/pod/job\n");
  put("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  CHECK(detail::usable_core_count(root) == all);
  put("sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
  CHECK(detail::usable_core_count(root) == 1);

  put("proc/self/cgroup", "4:cpu,cpuacct:/\n");
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  CHECK(detail::usable_core_count(root) == all);
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  CHECK(detail::usable_core_count(root) == 1);
  fs::remove_all(root);
}

}  // namespace twinmem::testing
