#pragma once

#include <ATen/core/Tensor.h>

namespace twinmem::detail {

/// The state of a device's default generator, as bytes on the CPU.
at::Tensor random_state(c10::Device device);
void set_random_state(c10::Device device, const at::Tensor& state);
/// A number that changes with each draw from the default generator.
std::uint64_t random_position(c10::Device device);

}  // namespace twinmem::detail
