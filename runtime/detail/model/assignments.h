#pragma once

namespace at {
class Tensor;
}

// PyTorch tells of an assignment to `.data` only beforehand, so a later op takes in the new memory.
// That keeps `model.to(dtype)` within the limit as it goes. Calls need the Lock.
namespace twinmem::detail {

void expect_assignment(const at::Tensor& tensor);
void adopt_assigned();

}  // namespace twinmem::detail
