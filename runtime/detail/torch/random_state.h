#pragma once

#include <ATen/core/Tensor.h>

namespace twinmem::detail {

/// The state of a device's default generator, as bytes on the CPU.
at::Tensor random_state(c10::Device device);
void set_random_state(c10::Device device, const at::Tensor& state);

}  // namespace twinmem::detail
