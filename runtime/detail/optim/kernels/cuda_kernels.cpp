#include <c10/cuda/CUDAStream.h>

#include <twinmem/runtime/detail/optim/kernels/cuda_launches.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem::detail {
namespace {

class CudaKernels final : public Kernels {
 public:
  void update(const UpdateJob& job) const override { launch(launch_update, job); }
  void measure(const NormJob& job) const override { launch(launch_norm, job); }
  void add_up(const Judgement& job) const override { launch(launch_add_up, job); }
  void judge(const Judgement& job) const override { launch(launch_judge, job); }

 private:
  template <typename Job>
  static void launch(void (*kernel)(const Job&, cudaStream_t), const Job& job) {
    kernel(job, c10::cuda::getCurrentCUDAStream().stream());
    if (const cudaError_t status = cudaGetLastError(); status != cudaSuccess) {
      fail<DeviceError>("an optimizer kernel could not be launched: ", cudaGetErrorString(status));
    }
  }
};

}  // namespace

const Kernels& cuda_kernels() {
  static const auto* const kernels = new CudaKernels;
  return *kernels;
}

}  // namespace twinmem::detail
