#include <twinmem/runtime/detail/optim/kernels/grid.h>
#include <twinmem/runtime/detail/optim/kernels/step_math.h>

namespace twinmem::detail {
namespace {

constexpr int kWarp = 32;
constexpr int kNormWidth = 8;

/// Thread 0 stores the sum over the block.
__device__ void store_sum(double sum, double* result) {
  __shared__ double warps[kThreads / kWarp];
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    sum += __shfl_down_sync(~0U, sum, distance);
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int i = 1; i < kThreads / kWarp; ++i) sum += warps[i];
  *result = sum;
}

/// Alignment changes how elements are loaded, not which thread adds them.
template <typename Gradient>
__global__ void __launch_bounds__(kThreads)
    sum_squares(NormJob job, bool is_aligned, double* results) {
  using Values = Vector<typename Gradient::Value, kNormWidth>;
  const auto* gradient = static_cast<const typename Gradient::Value*>(job.gradient);
  double sum = 0;
  for (std::int64_t i = (blockIdx.x * kThreads + threadIdx.x) * kNormWidth; i < job.count;
       i += gridDim.x * kThreads * kNormWidth) {
    Values values{};
    if (is_aligned && i + kNormWidth <= job.count) {
      values = *reinterpret_cast<const Values*>(gradient + i);
    } else {
#pragma unroll
      for (int j = 0; j < kNormWidth; ++j) {
        if (i + j < job.count) values.at[j] = gradient[i + j];
      }
    }
#pragma unroll
    for (int j = 0; j < kNormWidth; ++j) {
      const double value = Gradient::load(values.at[j]);
      sum += value * value;
    }
  }
  store_sum(sum, results + blockIdx.x);
}

__global__ void __launch_bounds__(kThreads) sum_blocks(NormJob job, int blocks) {
  double sum = 0;
  for (int i = threadIdx.x; i < blocks; i += kThreads) sum += job.scratch[i];
  store_sum(sum, job.squared_norm);
}

__global__ void add_up(Judgement job) {
  add_up_norms(job);
}

__global__ void judge(Judgement job) {
  judge_step(job);
}

}  // namespace

void norm_on_cuda(const NormJob& job, CudaStream stream) {
  const int blocks = block_count(job.count, kNormWidth, NormJob::kScratchCount);
  with_format(job.format, [&](auto gradient) {
    sum_squares<decltype(gradient)><<<blocks, kThreads, 0, stream>>>(
        job, aligned(job.gradient), blocks == 1 ? job.squared_norm : job.scratch);
  });
  if (blocks > 1) sum_blocks<<<1, kThreads, 0, stream>>>(job, blocks);
}

void add_up_on_cuda(const Judgement& job, CudaStream stream) {
  add_up<<<1, 1, 0, stream>>>(job);
}

void judge_on_cuda(const Judgement& job, CudaStream stream) {
  judge<<<1, 1, 0, stream>>>(job);
}

}  // namespace twinmem::detail
