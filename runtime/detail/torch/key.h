#pragma once

#include <c10/core/DispatchKey.h>

namespace at {
class Tensor;
}

namespace twinmem::detail {

/// The dispatch key that marks managed tensors. It is borrowed from torchdistx. It ranks above
/// autograd and autocast, and views inherit it.
inline constexpr c10::DispatchKey kKey = c10::DispatchKey::DeferredInit;

/// Routes every op on a tensor with the key through twinmem. Throws StateError if the key is taken.
void install_interception();
void set_key(const at::Tensor& tensor, bool on);

}  // namespace twinmem::detail
