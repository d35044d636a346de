#pragma once

#include <absl/functional/function_ref.h>
#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <twinmem/runtime/detail/optim/kernels/jobs.h>

/// A function from a .cu file, or null in a build without CUDA, which lacks those files.
#ifdef TWINMEM_WITH_CUDA
#define TWINMEM_IF_CUDA(function) (function)
#else
#define TWINMEM_IF_CUDA(function) nullptr
#endif

namespace twinmem::detail {

/// Any type other than the two of 16 bits counts as fp32.
inline Format format_of(c10::ScalarType type) {
  if (type == c10::kBFloat16) return Format::Bf16;
  return type == c10::kHalf ? Format::Fp16 : Format::Fp32;
}

/// Calls `launch` with PyTorch's current stream. Throws DeviceError if the launch fails, or if the
/// build has no CUDA.
void launch_on_cuda(absl::FunctionRef<void(CudaStream)> launch);

/// The two versions of one kernel.
template <typename Job>
struct Kernel {
  void (*on_cpu)(const Job&);
  void (*on_cuda)(const Job&, CudaStream);

  void operator()(c10::DeviceType device, const Job& job) const {
    if (device != c10::kCUDA) return on_cpu(job);
    launch_on_cuda([&](CudaStream stream) { on_cuda(job, stream); });
  }
};

}  // namespace twinmem::detail
