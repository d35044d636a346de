#pragma once

#include <memory>
#include <string>
#include <vector>

#include <ATen/ops/full.h>

#include <twinmem/runtime/stateful_tensor_manager.h>
#include <twinmem/stateful_tensor/moves.h>

#include "fixtures.h"

namespace twinmem::testing {

using Stateful = std::shared_ptr<StatefulTensor>;

/// An fp32 tensor of `bytes` in plain host memory.
inline at::Tensor host_values(std::int64_t bytes, double value = 1) {
  return at::full({bytes / 4}, value, at::kFloat);
}

inline at::Tensor device_values(const Device& device, std::int64_t bytes, double value = 1) {
  const auto scope = device.scope();
  return at::full({bytes / 4}, value, at::TensorOptions(at::kFloat).device(device.torch_device()));
}

inline bool all_equal(const at::Tensor& tensor, double value) {
  return tensor.numel() > 0 && tensor.cpu().eq(value).all().item<bool>();
}

inline Stateful registered(StatefulTensorManager& manager, const at::Tensor& payload,
                           const std::string& name = "") {
  auto tensor = std::make_shared<StatefulTensor>(payload, name);
  manager.register_tensor(tensor);
  return tensor;
}

/// Tensors named "t0", "t1" and so on, which start as zeros on the host.
inline std::vector<Stateful> registered_zeros(StatefulTensorManager& manager, int count,
                                              std::int64_t bytes) {
  std::vector<Stateful> tensors;
  tensors.reserve(count);
  for (int i = 0; i < count; ++i) {
    tensors.push_back(registered(manager, host_values(bytes, 0), "t" + std::to_string(i)));
  }
  return tensors;
}

/// One use from start to end. A write adds 1.
inline void use(StatefulTensorManager& manager, StatefulTensor& tensor, bool write = true) {
  tensor.trans_state(TensorState::Compute, !write);
  manager.adjust_layout();
  if (write) tensor.payload().add_(1);
  tensor.trans_state(TensorState::Hold);
}

/// The positions of the tensors that are on the device, such as "02".
inline std::string resident(const std::vector<Stateful>& tensors) {
  std::string positions;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i]->on_device()) positions += std::to_string(i);
  }
  return positions;
}

}  // namespace twinmem::testing
