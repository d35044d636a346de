#include <cmath>
#include <random>

#include <twinmem/runtime/adam.h>
#include <twinmem/runtime/detail/optim/kernels/codes.h>

#include "network.h"

namespace twinmem::testing {
namespace {

using detail::BlockCodes;

template <typename Optimizer>
struct Training {
  explicit Training(double cpu_share = 0, bool fp32_state = false)
      : optimizer({{.params = network.weights(), .lr = 0.01, .fp32_state = fp32_state}},
                  {.max_grad_norm = 0.01, .cpu_share = cpu_share}) {}

  void train(int steps, Runtime* runtime = nullptr) {
    for (int i = 0; i < steps; ++i) {
      network.backward(device);
      runtime != nullptr ? runtime->step(optimizer) : optimizer.step();
    }
  }

  at::Tensor matrix() { return network.weights()[0]; }
  optim::AdamState state() { return optimizer.state(matrix()); }

  TestDevice device;
  Network network{2, device.torch_device()};
  Optimizer optimizer;
};

}  // namespace

TEST_CASE("a code stands for the value next above or below, and on average for the value itself") {
  std::mt19937 random(1);
  const auto between = [&](double least, double most) {
    return static_cast<float>(std::exp2(std::uniform_real_distribution(least, most)(random)));
  };
  for (int trial = 0; trial < 300; ++trial) {
    const double top = std::uniform_real_distribution(-15.0, 50.0)(random);
    const double octaves = std::uniform_real_distribution(0.0, 21.0)(random);
    const float root = between(top - octaves, top);
    const float first = trial % 2 == 0 ? root : -root;
    const float second = root * root;
    CAPTURE(top, octaves, root);
    detail::Extremes block;
    for (const double size : {std::exp2(top), std::exp2(top - octaves), double{root}, 0.0}) {
      block.add(static_cast<float>(size), static_cast<float>(size) * static_cast<float>(size));
    }
    const BlockCodes codes(BlockCodes(block).scales());
    double first_sum = 0;
    double second_sum = 0;
    double worst = 0;
    for (std::uint32_t bits = 0; bits < 256; ++bits) {
      const double firsts = codes.first(codes.first_code(first, bits)) / first;
      const double seconds = codes.second(codes.second_code(second, bits * 256 + 128)) / second;
      worst = std::max({worst, std::abs(firsts - 1), std::abs(seconds - 1)});
      first_sum += firsts;
      second_sum += seconds;
    }
    REQUIRE(worst < 0.25);
    REQUIRE(std::abs(first_sum / 256 - 1) < 0.001);
    REQUIRE(std::abs(second_sum / 256 - 1) < 0.001);
    REQUIRE(codes.second(codes.second_code(0, 0xFFFF)) == 0);
    REQUIRE(codes.first(codes.first_code(0, 0xFF)) == 0);
    REQUIRE(codes.second(codes.second_code(1e-37F, 0)) >= 1e-37F);
  }
}

TEST_CASE("AdamW8bit gets the same bits resident, streamed, sliced and on the CPU") {
  const double matrices = GENERATE(100.0, 3.0, 2.25);
  const double cpu_share = GENERATE(0.0, 1.0);
  CAPTURE(matrices, cpu_share);
  Training<optim::AdamW8bit> plain;
  plain.train(4);
  Training<optim::AdamW8bit> managed(cpu_share);
  const auto limit_bytes = static_cast<std::int64_t>(matrices * Network::kMatrixBytes);
  Runtime runtime(managed.network.model,
                  {.device = managed.device, .model_data_limit = limit_bytes});
  managed.train(4, &runtime);
  runtime.close();
  CHECK(managed.matrix().cpu().equal(plain.matrix().cpu()));
  CHECK(managed.state().exp_avg.cpu().equal(plain.state().exp_avg.cpu()));
  CHECK(managed.state().moment_scales.cpu().equal(plain.state().moment_scales.cpu()));
  CHECK(plain.state().exp_avg_sq.scalar_type() == c10::kByte);
  CHECK_FALSE(plain.optimizer.state(plain.network.weights()[1]).moment_scales.defined());
}

TEST_CASE("state goes from AdamW8bit to AdamW directly and through a checkpoint") {
  const Scratch scratch;
  Training<optim::AdamW8bit> coded;
  Runtime saving(coded.network.model, {.device = coded.device});
  coded.train(3, &saving);
  saving.save(scratch.path, coded.optimizer);

  Training<optim::AdamW> direct;
  direct.optimizer.load_state(direct.matrix(), coded.state());
  Training<optim::AdamW8bit> wide(0, true);
  Runtime loading(wide.network.model, {.device = wide.device});
  loading.load(scratch.path, wide.optimizer);
  CHECK(wide.state().step == 3);
  CHECK(wide.state().exp_avg_sq.equal(direct.state().exp_avg_sq));

  Training<optim::AdamW> exact;
  exact.train(3);
  const at::Tensor expected = exact.state().exp_avg_sq;
  CHECK(direct.state().exp_avg_sq.sub(expected).norm().item<double>() <
        0.2 * expected.norm().item<double>());
  CHECK_FAILS(optim::AdamW8bit({}, {.moments_dtype = c10::kBFloat16}), InvalidArgumentError,
              "no moments_dtype");
}

}  // namespace twinmem::testing
