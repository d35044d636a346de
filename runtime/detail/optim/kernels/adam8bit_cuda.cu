#include <twinmem/runtime/detail/optim/kernels/adam8bit_math.h>
#include <twinmem/runtime/detail/optim/kernels/grid.h>

namespace twinmem::detail {
namespace {

/// Each thread takes this many elements, so half a warp takes a block.
constexpr int kWidth = 8;
constexpr int kLanes = kCodeBlock / kWidth;
constexpr int kWarpElements = 32 * kWidth;
constexpr std::int64_t kMostUpdateBlocks = 4096;

/// Moves a thread's elements: with one instruction if they are `Whole` and aligned, or else as
/// many of them as there are.
template <bool Whole>
struct Run {
  std::int64_t begin;
  std::int64_t count;

  [[nodiscard]] __device__ bool has(int j) const { return Whole || begin + j < count; }

  template <typename T>
  [[nodiscard]] __device__ Vector<T, kWidth> load(const T* data) const {
    if constexpr (Whole) return *reinterpret_cast<const Vector<T, kWidth>*>(data + begin);
    Vector<T, kWidth> values{};
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      if (has(j)) values.at[j] = data[begin + j];
    }
    return values;
  }

  template <typename T>
  __device__ void store(T* data, const Vector<T, kWidth>& values) const {
    if constexpr (Whole) {
      *reinterpret_cast<Vector<T, kWidth>*>(data + begin) = values;
    } else {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        if (has(j)) data[begin + j] = values.at[j];
      }
    }
  }
};

__device__ Extremes over_block(Extremes own) {
#pragma unroll
  for (int lane = kLanes / 2; lane > 0; lane /= 2) {
    own.most_first = max(own.most_first, __shfl_xor_sync(~0U, own.most_first, lane));
    own.most_second = max(own.most_second, __shfl_xor_sync(~0U, own.most_second, lane));
    own.below_second = min(own.below_second, __shfl_xor_sync(~0U, own.below_second, lane));
  }
  return own;
}

/// Both bounds are multiples of a warp's elements, since all its threads must take part.
template <typename Weight, typename Gradient, bool Whole>
__global__ void __launch_bounds__(kThreads)
    adam8bit_update(Adam8bitJob job, std::int64_t begin, std::int64_t end) {
  if (job.verdict->skip != 0) return;
  const AdamStep step = shared_step(job, job.settings);
  for (begin += (blockIdx.x * kThreads + threadIdx.x) * kWidth; begin < end;
       begin += gridDim.x * kThreads * kWidth) {
    const Run<Whole> run{begin, job.count};
    auto weights = run.load(static_cast<typename Weight::Value*>(job.weight));
    const auto gradients = run.load(static_cast<const typename Gradient::Value*>(job.gradient));
    auto first_codes = run.load(job.first_codes);
    auto second_codes = run.load(job.second_codes);
    Vector<std::int8_t, kWidth> remainders{};
    if constexpr (Weight::kHasExtra) remainders = run.load(job.remainders);
    std::uint32_t* scales = job.scales + static_cast<std::uint64_t>(begin) / kCodeBlock;
    const BlockCodes before(run.has(0) ? *scales : 0U);
    const BlockRandom random(step, job, begin);

    Uncoded elements[kWidth];
    Extremes extremes;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      elements[j] = {before.first(first_codes.at[j]), before.second(second_codes.at[j]),
                     random.at(threadIdx.x % kLanes * kWidth + j)};
      elements[j].update<Weight>(step, Gradient::load(gradients.at[j]), weights.at[j],
                                 remainders.at[j]);
      if (run.has(j)) extremes.add(elements[j].first, elements[j].second);
    }
    run.store(static_cast<typename Weight::Value*>(job.weight), weights);
    if constexpr (Weight::kHasExtra) run.store(job.remainders, remainders);

    const BlockCodes after(over_block(extremes));
#pragma unroll
    for (int j = 0; j < kWidth; ++j) elements[j].code(after, first_codes.at[j], second_codes.at[j]);
    run.store(job.first_codes, first_codes);
    run.store(job.second_codes, second_codes);
    // The block's other threads have read its old scales by then.
    __syncwarp();
    if (threadIdx.x % kLanes == 0 && run.has(0)) *scales = after.scales();
  }
}

template <typename Weight, typename Gradient, bool Whole>
void launch(const Adam8bitJob& job, std::int64_t begin, std::int64_t end, CudaStream stream) {
  if (begin == end) return;
  adam8bit_update<Weight, Gradient, Whole>
      <<<block_count(end - begin, kWidth, kMostUpdateBlocks), kThreads, 0, stream>>>(job, begin,
                                                                                     end);
}

}  // namespace

void adam8bit_on_cuda(const Adam8bitJob& job, CudaStream stream) {
  const bool wide = aligned(job.weight) && aligned(job.gradient) && aligned(job.remainders) &&
                    aligned(job.first_codes) && aligned(job.second_codes);
  const std::int64_t whole = wide ? job.count / kWarpElements * kWarpElements : 0;
  const std::int64_t end = (job.count + kWarpElements - 1) / kWarpElements * kWarpElements;
  with_formats(job, [&](auto weight, auto gradient) {
    launch<decltype(weight), decltype(gradient), true>(job, 0, whole, stream);
    launch<decltype(weight), decltype(gradient), false>(job, whole, end, stream);
  });
}

}  // namespace twinmem::detail
