#include <filesystem>
#include <fstream>
#include <random>

#include <twinmem/runtime/adam.h>
#include <twinmem/runtime/detail/optim/cpu_share_balance.h>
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
struct Machine {
  /// With no share, and for all of the updates.
  double streamed_seconds = 0.4;
  double link_seconds = 0.6;
  double cpu_seconds = 0.8;

  [[nodiscard]] double best_share() const {
    return streamed_seconds / (link_seconds + 0.85 * cpu_seconds);
  }
  /// Returns how often the share changed.
  int train(detail::CpuShareBalance& balance, int steps, double least_forward, double most_forward,
            double noise = 0) const {
    std::mt19937 random(1);
    std::uniform_real_distribution<double> forwards(least_forward, most_forward);
    std::uniform_real_distribution<double> errors(1 - noise, 1 + noise);
    int changes = 0;
    for (int step = 0; step < steps; ++step) {
      const double share = balance.share();
      const double forward = forwards(random);
      const double link = (streamed_seconds - share * link_seconds) * errors(random);
      const double cpu = cpu_seconds * errors(random);
      const double updates = std::max({forward, link, share * cpu});
      balance.record({3 * forward + updates, updates, updates - forward, link, link_seconds, cpu});
      changes += balance.share() != share ? 1 : 0;
    }
    return changes;
  }
};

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

TEST_CASE("the CPU's share reaches the balance in one change, whatever the steps' sizes") {
  const Machine machine{.cpu_seconds = GENERATE(0.6, 0.8, 1.6)};
  const double most_forward = GENERATE(0.03, 0.15);
  detail::CpuShareBalance balance;
  // The first guess has the CPU's rate wrong.
  balance.guess({.busy_link_seconds = 0.4, .link_seconds = 0.6, .cpu_seconds = 0.3});
  CHECK(balance.share() == Approx(0.4 / (0.6 + 0.85 * 0.3)));
  CHECK(machine.train(balance, 6, 0.03, most_forward) == 1);
  CHECK(balance.settled());
  CHECK(balance.share() == Approx(machine.best_share()));
  CHECK(machine.train(balance, 500, 0.03, most_forward, 0.1) == 0);
}

TEST_CASE("the CPU's share follows the machine and the need") {
  detail::CpuShareBalance balance;
  Machine().train(balance, 100, 0.1, 0.1);
  const Machine slowed{.cpu_seconds = 2};
  slowed.train(balance, 70, 0.1, 0.1);
  CHECK(balance.share() == Approx(slowed.best_share()).epsilon(0.05));
  slowed.train(balance, 70, 20, 20);
  CHECK(balance.share() == 0);
  CHECK(balance.settled());
}

TEST_CASE("a pause of the launching thread does not lower the CPU's share") {
  detail::CpuShareBalance balance;
  balance.guess({.busy_link_seconds = 0.4, .link_seconds = 0.6, .cpu_seconds = 0.6});
  const double share = balance.share();
  for (int i = 0; i < 5; ++i) balance.record({0.65, 0.38, 0.07, 0.1, 0.6, 0.55});
  CHECK(balance.share() == share);
}

TEST_CASE("the CPU gets no share for a stall under 3% of a step, and none that the RAM lacks") {
  detail::CpuShareBalance balance;
  for (int i = 0; i < 5; ++i) balance.record({1.92, 0.573, 0.05, 0.57, 1.245, 1.53});
  CHECK(balance.share() == 0);
  for (int i = 0; i < 50; ++i) balance.record({1.0, 0.7, 0.6, 0.7, 0.7, 0.7}, 0.1);
  CHECK(balance.share() == 0.1);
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
