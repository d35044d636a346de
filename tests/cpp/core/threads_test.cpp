#include <atomic>
#include <future>
#include <thread>
#include <tuple>

#include <ATen/ops/cat.h>
#include <absl/cleanup/cleanup.h>

#include <twinmem/runtime/adam.h>
#include <twinmem/runtime/detail/model/runtime_core.h>

#include "network.h"

namespace twinmem::testing {
namespace {

constexpr int kSteps = 20;

struct Job {
  void train(int steps) {
    for (int i = 0; i < steps; ++i) {
      network.backward(device);
      runtime.step(optimizer);
    }
  }

  at::Tensor values() {
    std::vector<at::Tensor> flat;
    for (const at::Tensor& weight : network.weights()) {
      flat.push_back(weight.detach().cpu().flatten());
      flat.push_back(optimizer.state(weight).exp_avg_sq.cpu().flatten());
    }
    return at::cat(flat);
  }

  /// Trains on this thread while another calls `work` again and again.
  template <typename Work>
  void train_beside(Work work) {
    train(1);
    std::atomic<bool> done{false};
    auto other = std::async(std::launch::async, [&] {
      const at::NoGradGuard no_grad;
      for (bool last = false; !last; std::this_thread::yield()) {
        last = done;
        work();
      }
    });
    {
      const absl::Cleanup stop = [&] { done = true; };
      train(kSteps - 1);
    }
    other.get();
  }

  TestDevice device;
  Network network{3, c10::kCPU};
  Runtime runtime{network.model, {.device = device, .model_data_limit = 8 * Network::kMatrixBytes}};
  optim::AdamW optimizer{{{.params = network.weights(), .lr = 0.01}}, {.cpu_share = 0.5}};
};

TEST_CASE("a thread that reads the weights, the state and the statistics changes no result") {
  Job alone;
  alone.train(kSteps);
  Job watched;
  watched.train_beside([&] {
    for (const at::Tensor& weight : watched.network.weights()) {
      std::ignore = weight.sum();
      std::ignore = watched.optimizer.state(weight);
    }
    std::ignore = watched.runtime.totals().stall_seconds();
  });
  CHECK(watched.values().equal(alone.values()));
}

TEST_CASE("each save of another thread holds a whole step") {
  const Scratch scratch;
  int saves = 0;
  Job saving;
  saving.train_beside([&] {
    if (saves < kSteps)
      saving.runtime.save(scratch.path / std::to_string(saves++), saving.optimizer);
  });
  Job reader;
  Job reference;
  std::int64_t taken = 0;
  for (int i = 0; i < saves; ++i) {
    reader.runtime.load(scratch.path / std::to_string(i), reader.optimizer);
    const std::int64_t step = reader.optimizer.state(reader.network.weights().front()).step;
    reference.train(static_cast<int>(step - std::exchange(taken, step)));
    CHECK(reader.values().equal(reference.values()));
  }
}

TEST_CASE("a thread in the middle of a step cannot save, load or close") {
  const Scratch scratch;
  Job job;
  job.runtime.save(scratch.path);
  const std::shared_ptr<void> step = job.runtime.core().guard_step();
  CHECK_FAILS(job.runtime.save(scratch.path), StateError, "in the middle of a step");
  CHECK_FAILS(job.runtime.load(scratch.path), StateError, "in the middle of a step");
  CHECK_FAILS(job.runtime.close(), StateError, "in the middle of a step");
}

}  // namespace
}  // namespace twinmem::testing
