#include <twinmem/runtime/detail/optim/kernels/launch.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem::detail {

void launch_on_cuda(absl::FunctionRef<void(CudaStream)> /*launch*/) {
  fail<DeviceError>("this twinmem was built without CUDA, so its optimizer cannot update a CUDA ",
                    "tensor. Build it again with the CUDA Toolkit installed");
}

}  // namespace twinmem::detail
