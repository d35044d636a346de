#pragma once

#include <memory>

#include <torch/csrc/utils/pybind.h>

#include <twinmem/stateful_tensor/device.h>

#include "bind.h"

namespace twinmem::python {

/// Holds something, such as pins or a scope, until the end of a `with` block.
struct Token {
  std::shared_ptr<void> held;
};

/// A Device, a name, or a torch.device.
Device to_device(py::handle device);

}  // namespace twinmem::python
