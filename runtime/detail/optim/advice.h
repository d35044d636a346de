#pragma once

#include <cstdint>
#include <vector>

#include <twinmem/runtime/detail/model/runtime_core.h>

namespace twinmem::detail {

/// The optimizer of these weights keeps `state_bytes` for them. If 8-bit state would take far less,
/// each HostMemoryError of the runtime says so from now on. It is exported for the Python binding.
TWINMEM_API void advise_8bit_state(RuntimeCore& runtime, const std::vector<at::Tensor>& weights,
                                   std::int64_t state_bytes);

}  // namespace twinmem::detail
