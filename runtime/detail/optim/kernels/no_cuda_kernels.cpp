#include <twinmem/runtime/detail/optim/kernels/kernels.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem::detail {

const Kernels& cuda_kernels() {
  fail<DeviceError>("this twinmem was built without CUDA, so its optimizer cannot update a CUDA ",
                    "tensor. Build it again with the CUDA Toolkit installed");
}

}  // namespace twinmem::detail
