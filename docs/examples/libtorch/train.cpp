// Trains a network under a limit with LibTorch alone, then without twinmem, and compares the bits.
//
//   train [DEVICE]     "cuda", "cuda:1", "emulated", or by default a GPU if there is one
#include <cstdio>
#include <exception>

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/optim/adamw.h>

#include <twinmem/twinmem.h>

namespace {

constexpr std::int64_t kWidth = 256;
constexpr int kSteps = 8;

torch::nn::Sequential make_model() {
  at::manual_seed(0);
  torch::nn::Sequential model;
  for (int layer = 0; layer < 12; ++layer) {
    model->push_back(torch::nn::LayerNorm(torch::nn::LayerNormOptions({kWidth})));
    model->push_back(torch::nn::Linear(kWidth, kWidth));
    model->push_back(torch::nn::GELU());
  }
  return model;
}

/// Leaves the gradients of one batch in the model, and returns its loss.
double forward_and_backward(torch::nn::Sequential& model, c10::Device device) {
  const torch::Tensor input = torch::randn({32, kWidth}).to(device);
  const torch::Tensor loss = (model->forward(input) - input.sin()).square().mean();
  loss.backward();
  return loss.item<double>();
}

torch::nn::Sequential train_managed(const twinmem::Device& device) {
  torch::nn::Sequential model = make_model();
  // Weights, gradients and two moments take 12 MiB.
  const auto runtime = twinmem::manage(model, {.device = device, .model_data_limit = "4MiB"});
  torch::optim::AdamW optimizer(model->parameters(), 1e-3);
  for (int step = 0; step < kSteps; ++step) {
    const double loss = forward_and_backward(model, device.torch_device());
    runtime->step(optimizer);
    optimizer.zero_grad();

    const twinmem::IterationStats stats = *runtime->last_iteration();
    std::printf("step %d: loss %.4f, model data on the device %s, moved %s\n", step, loss,
                twinmem::format_bytes(stats.peak_model_bytes).c_str(),
                twinmem::format_bytes(stats.move_volume).c_str());
  }
  runtime->close();
  return model;
}

torch::nn::Sequential train_plain(c10::Device device) {
  torch::nn::Sequential model = make_model();
  model->to(device);
  torch::optim::AdamW optimizer(model->parameters(), 1e-3);
  for (int step = 0; step < kSteps; ++step) {
    forward_and_backward(model, device);
    optimizer.step();
    optimizer.zero_grad();
  }
  return model;
}

}  // namespace

int main(int argc, char** argv) try {
  const twinmem::Device device(argc > 1 ? argv[1] : "auto");
  const auto managed = train_managed(device)->parameters();
  const auto plain = train_plain(device.torch_device())->parameters();
  bool same = true;
  for (std::size_t i = 0; i < plain.size(); ++i) {
    same = same && managed[i].cpu().equal(plain[i].cpu());
  }
  std::printf("The weights %s plain LibTorch's, bit for bit.\n", same ? "are" : "are NOT");
  return same ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
