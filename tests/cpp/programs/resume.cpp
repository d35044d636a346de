// Resumes from the checkpoint in FOLDER, trains two steps, halves the learning rate and saves
// there. tests/python/checkpoint/test_across_languages.py has the same loop in Python.
#include <iostream>

#include <ATen/ops/linear.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>

#include <twinmem/runtime/adam.h>
#include <twinmem/runtime/runtime.h>

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: resume FOLDER DEVICE");
  const at::Tensor weight = at::zeros({8, 8}, at::kBFloat16).requires_grad_();
  const at::Tensor bias = at::zeros({8}, at::kBFloat16).requires_grad_();
  const twinmem::Device device(argv[2]);
  twinmem::Runtime runtime({.weights = {{"weight", weight}, {"bias", bias}}}, {.device = device});
  twinmem::optim::AdamW optimizer({{.params = {weight}}, {.params = {bias}}},
                                  {.max_grad_norm = 0.5, .loss_scale_growth_interval = 3});
  runtime.load(argv[1], optimizer);
  for (int step = 0; step < 2; ++step) {
    const at::Tensor inputs = at::randn({4, 8}).to(device.torch_device(), at::kBFloat16);
    const at::Tensor noise = at::randn({4, 8}, at::device(device.torch_device()));
    optimizer.scale_loss(at::linear(inputs, weight, bias).sub(noise).square().mean()).backward();
    runtime.step(optimizer);
    optimizer.zero_grad();
  }
  for (twinmem::optim::ParamGroup& group : optimizer.param_groups()) group.lr /= 2;
  runtime.save(argv[1], optimizer);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
