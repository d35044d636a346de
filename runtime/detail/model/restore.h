#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

#include <twinmem/runtime/detail/engine/engine.h>

namespace twinmem::detail {

/// Makes `tensors` ordinary again: on `origin` if all of them fit there, else on the CPU. Ties are
/// kept. It takes the Lock tensor by tensor, so that memory is freed as it goes.
void restore_tensors(Engine& engine, const std::vector<at::Tensor>& tensors, c10::Device origin);

}  // namespace twinmem::detail
