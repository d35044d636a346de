// What docs/architecture.md promises: a new optimizer needs only its rule.
#include <algorithm>
#include <cmath>

#include <ATen/ops/cat.h>

#include <twinmem/runtime/detail/optim/deferred_updates.h>
#include <twinmem/runtime/optimizer.h>

#include "network.h"

namespace twinmem::testing {
namespace {

constexpr std::int64_t kBlock = 48;

/// SGD whose momentum is 8-bit integers, with one scale for each block. It takes fp32 weights.
class QuantizedMomentum final : public detail::UpdateRule {
 public:
  [[nodiscard]] detail::StateParts parts(c10::ScalarType /*weight_type*/) const override {
    return {{.key = "momentum", .dtype = c10::kChar},
            {.key = "scale", .dtype = c10::kFloat, .elements_per_item = kBlock},
            {.key = "travelled", .dtype = c10::kFloat}};
  }
  [[nodiscard]] std::int64_t granule() const override { return kBlock; }

  void update(const detail::UpdateJob& job, c10::DeviceType /*device*/) const override {
    if (job.verdict->skip != 0) return;
    auto* weight = static_cast<float*>(job.weight);
    const auto* gradient = static_cast<const float*>(job.gradient);
    auto* momentum = static_cast<std::int8_t*>(job.state[0]);
    auto* travelled = static_cast<float*>(job.state[2]);
    for (std::int64_t first = 0; first < job.count; first += kBlock) {
      float& scale = static_cast<float*>(job.state[1])[first / kBlock];
      const std::int64_t end = std::min(first + kBlock, job.count);
      const auto next = [&, old = scale](std::int64_t i) {
        return 0.9F * old * static_cast<float>(momentum[i]) +
               job.verdict->gradient_factor * gradient[i];
      };
      scale = 1e-30F;
      for (std::int64_t i = first; i < end; ++i) scale = std::max(scale, std::abs(next(i)) / 127);
      for (std::int64_t i = first; i < end; ++i) {
        weight[i] -= next(i);
        travelled[i] += std::abs(next(i));
        momentum[i] = static_cast<std::int8_t>(std::lround(next(i) / scale));
      }
    }
  }
};

class QuantizedSgd final : public optim::Optimizer {
 public:
  QuantizedSgd(std::vector<at::Tensor> weights, double cpu_share)
      : Optimizer(detail::DeferredUpdates::create({.max_grad_norm = 0.1, .cpu_share = cpu_share})),
        group_{std::move(weights), std::make_shared<QuantizedMomentum>()} {}

 private:
  [[nodiscard]] std::vector<detail::UpdateGroup> update_groups() const override { return {group_}; }
  [[nodiscard]] std::string class_name() const override { return "QuantizedSgd"; }
  [[nodiscard]] std::string group_settings(std::size_t /*group*/) const override { return "{}"; }
  std::function<void()> read_group_settings(std::size_t /*group*/,
                                            const std::string& /*json*/) override {
    return [] {};
  }

  detail::UpdateGroup group_;
};

struct Job {
  explicit Job(double cpu_share = 0) : optimizer(network.weights(), cpu_share) {}

  void train(int steps, Runtime* runtime = nullptr) {
    for (int i = 0; i < steps; ++i) {
      network.backward(device);
      runtime != nullptr ? runtime->step(optimizer) : optimizer.step();
    }
  }

  /// All weights and all state.
  at::Tensor values() {
    std::vector<at::Tensor> flat;
    for (const at::Tensor& weight : network.weights()) {
      flat.push_back(weight.detach().flatten());
      for (const NamedTensor& part : optimizer.core().state(weight).parts) {
        flat.push_back(part.tensor.flatten().to(at::kFloat));
      }
    }
    return at::cat(flat);
  }

  Device device{"emulated"};
  Network network{3, c10::kCPU};
  QuantizedSgd optimizer;
};

TEST_CASE("a rule with block scales gets the same bits resident, streamed, sliced and on the CPU") {
  const std::int64_t matrices = GENERATE(100, 5, 3);
  const double cpu_share = GENERATE(0.0, 0.5, 1.0);
  CAPTURE(matrices, cpu_share);
  Job plain;
  plain.train(4);
  Job managed(cpu_share);
  Runtime runtime(managed.network.model,
                  {.device = managed.device, .model_data_limit = matrices * Network::kMatrixBytes});
  managed.train(4, &runtime);
  CHECK(runtime.totals().peak_model_bytes <= matrices * Network::kMatrixBytes);
  runtime.close();
  CHECK(managed.values().equal(plain.values()));
  const detail::WeightState state = plain.optimizer.core().state(plain.network.weights()[0]);
  CHECK(state.find("scale").numel() == 86);
  CHECK(state.find("momentum").abs().max().item<int>() == 127);
}

TEST_CASE("the state of any rule goes through a checkpoint") {
  const Scratch scratch;
  Job whole;
  Runtime saving(whole.network.model, {.device = whole.device});
  whole.train(2, &saving);
  saving.save(scratch.path, whole.optimizer);
  whole.train(2, &saving);

  Job resumed;
  Runtime loading(resumed.network.model,
                  {.device = resumed.device, .model_data_limit = 5 * Network::kMatrixBytes});
  loading.load(scratch.path, resumed.optimizer);
  resumed.train(2, &loading);
  saving.close();
  loading.close();
  CHECK(resumed.values().equal(whole.values()));
}

}  // namespace
}  // namespace twinmem::testing
