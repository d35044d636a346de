#include <algorithm>

#include <twinmem/runtime/detail/optim/kernels/cuda_launches.h>

namespace twinmem::detail {
namespace {

constexpr int kThreads = 256;
constexpr int kWarp = 32;
/// The elements that a thread moves with one instruction for each array.
constexpr int kUpdateWidth = 4;
constexpr int kNormWidth = 8;
constexpr std::int64_t kMostUpdateBlocks = 4096;

template <typename T, int Width>
struct alignas(sizeof(T) * Width < 16 ? sizeof(T) * Width : 16) Pack {
  T at[Width];
};

bool aligned(const void* data) {
  return reinterpret_cast<std::uintptr_t>(data) % 16 == 0;
}

int block_count(std::int64_t count, int width, std::int64_t most) {
  return static_cast<int>(std::min(most, count / (width * kThreads) + 1));
}

template <typename Weight, typename Gradient, typename Moment, int Width>
__device__ void update_packs(const UpdateJob& job, const Rule& rule, std::int64_t begin,
                             std::int64_t end) {
  auto* weights = static_cast<Pack<typename Weight::Value, Width>*>(job.weight);
  auto* extras = static_cast<Pack<typename Weight::Extra, Width>*>(job.extra);
  const auto* gradients = static_cast<const Pack<typename Gradient::Value, Width>*>(job.gradient);
  auto* exp_avgs = static_cast<Pack<typename Moment::Value, Width>*>(job.exp_avg);
  auto* exp_avg_sqs = static_cast<Pack<typename Moment::Value, Width>*>(job.exp_avg_sq);
  for (std::int64_t i = begin + blockIdx.x * kThreads + threadIdx.x; i < end;
       i += gridDim.x * kThreads) {
    auto weight = weights[i];
    const auto gradient = gradients[i];
    auto exp_avg = exp_avgs[i];
    auto exp_avg_sq = exp_avg_sqs[i];
    Pack<typename Weight::Extra, Width> extra{};
    if constexpr (Weight::kHasExtra) extra = extras[i];
#pragma unroll
    for (int j = 0; j < Width; ++j) {
      rule.apply<Weight, Gradient, Moment>(static_cast<std::uint32_t>(job.first + i * Width + j),
                                           weight.at[j], extra.at[j], gradient.at[j], exp_avg.at[j],
                                           exp_avg_sq.at[j]);
    }
    weights[i] = weight;
    if constexpr (Weight::kHasExtra) extras[i] = extra;
    exp_avgs[i] = exp_avg;
    exp_avg_sqs[i] = exp_avg_sq;
  }
}

template <typename Weight, typename Gradient, typename Moment>
__global__ void __launch_bounds__(kThreads) adam_update(UpdateJob job, std::int64_t packs) {
  if (job.verdict->skip != 0) return;
  // The rule takes some fp64, which is slow on most cards, so one thread works it out.
  __shared__ alignas(Rule) char shared[sizeof(Rule)];
  if (threadIdx.x == 0)
    *reinterpret_cast<Rule*>(shared) = Rule(job.group, *job.verdict, *job.step, job.seed);
  __syncthreads();
  const Rule rule = *reinterpret_cast<const Rule*>(shared);
  update_packs<Weight, Gradient, Moment, kUpdateWidth>(job, rule, 0, packs);
  update_packs<Weight, Gradient, Moment, 1>(job, rule, packs * kUpdateWidth, job.count);
}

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
  using Values = Pack<typename Gradient::Value, kNormWidth>;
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

void launch_update(const UpdateJob& job, cudaStream_t stream) {
  const bool packed = aligned(job.weight) && aligned(job.gradient) && aligned(job.extra) &&
                      aligned(job.exp_avg) && aligned(job.exp_avg_sq);
  with_formats(job, [&](auto weight, auto gradient, auto moment) {
    adam_update<decltype(weight), decltype(gradient), decltype(moment)>
        <<<block_count(job.count, kUpdateWidth, kMostUpdateBlocks), kThreads, 0, stream>>>(
            job, packed ? job.count / kUpdateWidth : 0);
  });
}

void launch_norm(const NormJob& job, cudaStream_t stream) {
  const int blocks = block_count(job.count, kNormWidth, NormJob::kScratchCount);
  with_format(job.format, [&](auto gradient) {
    sum_squares<decltype(gradient)><<<blocks, kThreads, 0, stream>>>(
        job, aligned(job.gradient), blocks == 1 ? job.squared_norm : job.scratch);
  });
  if (blocks > 1) sum_blocks<<<1, kThreads, 0, stream>>>(job, blocks);
}

void launch_add_up(const Judgement& job, cudaStream_t stream) {
  add_up<<<1, 1, 0, stream>>>(job);
}

void launch_judge(const Judgement& job, cudaStream_t stream) {
  judge<<<1, 1, 0, stream>>>(job);
}

}  // namespace twinmem::detail
