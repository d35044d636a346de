#include <c10/cuda/CUDAStream.h>

#include <twinmem/runtime/detail/optim/kernels/launch.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem::detail {

void launch_on_cuda(absl::FunctionRef<void(CudaStream)> launch) {
  launch(c10::cuda::getCurrentCUDAStream().stream());
  if (const cudaError_t status = cudaGetLastError(); status != cudaSuccess) {
    fail<DeviceError>("an optimizer kernel could not be launched: ", cudaGetErrorString(status));
  }
}

}  // namespace twinmem::detail
