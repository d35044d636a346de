#pragma once

#include <cuda_runtime_api.h>

#include <twinmem/runtime/detail/optim/kernels/kernels.h>

// The part that nvcc compiles. It sees no PyTorch header.
namespace twinmem::detail {

void launch_update(const UpdateJob& job, cudaStream_t stream);
void launch_norm(const NormJob& job, cudaStream_t stream);
void launch_add_up(const Judgement& job, cudaStream_t stream);
void launch_judge(const Judgement& job, cudaStream_t stream);

}  // namespace twinmem::detail
