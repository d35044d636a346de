#include <atomic>
#include <chrono>
#include <future>
#include <stdexcept>
#include <thread>
#include <tuple>

#include <ATen/ops/cat.h>
#include <absl/cleanup/cleanup.h>

#include <twinmem/runtime/adam.h>
#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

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

TEST_CASE("a failed backward that another thread still cleans up does not hinder a close") {
  Job job;
  auto& core = job.runtime.core();
  const at::Tensor weight = job.network.weights().front();
  std::promise<void> in_backward;
  std::promise<void> locked;
  const auto call = core.enter_unit({weight}, "unit");
  const at::Tensor inner = weight.sum();
  inner.register_hook([&](const at::Tensor&) {
    in_backward.set_value();
    locked.get_future().wait();
    throw std::runtime_error("backward fails");
  });
  const at::Tensor output = inner.neg();
  core.leave_unit(*call, {output}, true);

  auto backward = std::async(std::launch::async, [&] { output.backward(); });
  in_backward.get_future().wait();
  {
    const detail::Lock lock;
    CHECK(core.engine().usage().pinned_bytes > 0);
    locked.set_value();
    // The other thread gets as far as it can without the Lock.
    std::ignore = backward.wait_for(std::chrono::milliseconds(200));
    CHECK_NOTHROW(job.runtime.close());
  }
  CHECK_THROWS_AS(backward.get(), std::runtime_error);
}

}  // namespace
}  // namespace twinmem::testing
