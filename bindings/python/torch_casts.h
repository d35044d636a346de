#pragma once

#include <memory>

#include <torch/csrc/utils/pybind.h>

#include <twinmem/runtime/runtime.h>

#include "bind.h"

namespace twinmem::python {

/// Holds something, such as pins or a scope, until the end of a `with` block.
struct Token {
  std::shared_ptr<void> held;
};

using Named = std::vector<std::pair<std::string, at::Tensor>>;
std::vector<NamedTensor> to_named(const Named& pairs);
Named to_pairs(const std::vector<NamedTensor>& tensors);

/// A Device, a name, or a torch.device.
Device to_device(py::handle device);

ActivationMode to_activation_mode(py::handle mode);
/// A path or None.
std::optional<std::filesystem::path> to_folder(py::handle disk);

}  // namespace twinmem::python
