#pragma once

#include <string>
#include <vector>

#include <ATen/core/grad_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/zeros_like.h>

#include <twinmem/runtime/runtime.h>

#include "fixtures.h"

namespace twinmem::testing {

/// Dense layers with SGD and momentum. A step that throws can be called again, and then goes on
/// from the operation that failed.
class Network {
 public:
  static constexpr std::int64_t kWidth = 64;
  static constexpr std::int64_t kMatrixBytes = kWidth * kWidth * 4;

  Network(int layers, c10::Device device) {
    for (int i = 0; i < layers; ++i) {
      for (const at::Tensor& values : {pattern(kWidth, i).div(8), pattern(1, i).view({kWidth})}) {
        model.weights.push_back({"w" + std::to_string(model.weights.size()),
                                 values.to(device, at::kFloat, false, true).requires_grad_()});
      }
    }
    momenta_.resize(model.weights.size());
  }

  [[nodiscard]] std::int64_t weight_bytes() const {
    return std::ssize(model.weights) / 2 * (kMatrixBytes + kWidth * 4);
  }

  [[nodiscard]] std::vector<at::Tensor> weights() const {
    std::vector<at::Tensor> tensors;
    tensors.reserve(model.weights.size());
    for (const NamedTensor& weight : model.weights) tensors.push_back(weight.tensor);
    return tensors;
  }

  /// With a runtime, that places the activations.
  void backward(const Device& device, Runtime* runtime = nullptr) {
    for (const NamedTensor& weight : model.weights) weight.tensor.mutable_grad().reset();
    const auto scope = device.scope();
    const auto placing = runtime != nullptr ? runtime->place_activations() : nullptr;
    at::Tensor x = pattern(rows, steps_).to(device.torch_device());
    for (std::size_t i = 0; i < model.weights.size(); i += 2) {
      x = x.matmul(model.weights[i].tensor.t()).add(model.weights[i + 1].tensor).tanh();
    }
    x.square().mean().backward();
  }

  void step() {
    const at::NoGradGuard no_grad;
    for (; operation_ < 3 * momenta_.size(); ++operation_) {
      const at::Tensor& weight = model.weights[operation_ / 3].tensor;
      at::Tensor& momentum = momenta_[operation_ / 3];
      if (!momentum.defined()) momentum = at::zeros_like(weight);
      if (operation_ % 3 == 0) momentum.mul_(0.9);
      if (operation_ % 3 == 1) momentum.add_(weight.grad());
      if (operation_ % 3 == 2) weight.add_(momentum, -0.1);
    }
    operation_ = 0;
    ++steps_;
  }

  void train(const Device& device, int steps, Runtime* runtime = nullptr) {
    for (int i = 0; i < steps; ++i) {
      backward(device, runtime);
      runtime != nullptr ? runtime->step(*this) : step();
    }
  }

  /// Whether the weights, gradients and momenta have the same bits.
  [[nodiscard]] bool same_as(const Network& other) const {
    const auto same = [](const at::Tensor& a, const at::Tensor& b) {
      return a.detach().cpu().equal(b.detach().cpu());
    };
    for (std::size_t i = 0; i < momenta_.size(); ++i) {
      const at::Tensor& mine = model.weights[i].tensor;
      const at::Tensor& theirs = other.model.weights[i].tensor;
      if (!same(mine, theirs) || !same(mine.grad(), theirs.grad()) ||
          !same(momenta_[i], other.momenta_[i])) {
        return false;
      }
    }
    return true;
  }

  ModelTensors model;
  std::int64_t rows = 4;

 private:
  static at::Tensor pattern(std::int64_t rows, int seed) {
    return at::arange(rows * kWidth, at::kFloat).square().add(seed).sin().view({rows, kWidth});
  }

  std::vector<at::Tensor> momenta_;
  std::size_t operation_ = 0;
  int steps_ = 0;
};

}  // namespace twinmem::testing
