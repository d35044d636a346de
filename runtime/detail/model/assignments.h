#pragma once

namespace at {
class Tensor;
}

// PyTorch tells of an assignment to `.data` only beforehand, so a later op takes in the new memory.
// That keeps `model.to(dtype)` within the limit as it goes. Calls need the Lock.
#include <twinmem/stateful_tensor/export.h>

namespace twinmem::detail {

void expect_assignment(const at::Tensor& tensor);
void adopt_assigned();

/// `tensor.data = other`, also to or from the meta device, and unseen by a tensor subclass. It is
/// exported for the Python binding alone.
TWINMEM_API void assign_unseen(const at::Tensor& tensor, const at::Tensor& other);

}  // namespace twinmem::detail
