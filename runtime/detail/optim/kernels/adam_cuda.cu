#include <twinmem/runtime/detail/optim/kernels/adam_math.h>
#include <twinmem/runtime/detail/optim/kernels/grid.h>

namespace twinmem::detail {
namespace {

constexpr int kUpdateWidth = 4;
constexpr std::int64_t kMostUpdateBlocks = 4096;

template <typename Weight, typename Gradient, typename Moment, int Width>
__device__ void update_vectors(const AdamJob& job, const AdamStep& rule, std::int64_t begin,
                               std::int64_t end) {
  auto* weights = static_cast<Vector<typename Weight::Value, Width>*>(job.weight);
  auto* extras = static_cast<Vector<typename Weight::Extra, Width>*>(job.extra);
  const auto* gradients = static_cast<const Vector<typename Gradient::Value, Width>*>(job.gradient);
  auto* exp_avgs = static_cast<Vector<typename Moment::Value, Width>*>(job.exp_avg);
  auto* exp_avg_sqs = static_cast<Vector<typename Moment::Value, Width>*>(job.exp_avg_sq);
  for (std::int64_t i = begin + blockIdx.x * kThreads + threadIdx.x; i < end;
       i += gridDim.x * kThreads) {
    auto weight = weights[i];
    const auto gradient = gradients[i];
    auto exp_avg = exp_avgs[i];
    auto exp_avg_sq = exp_avg_sqs[i];
    Vector<typename Weight::Extra, Width> extra{};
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
__global__ void __launch_bounds__(kThreads) adam_update(AdamJob job, std::int64_t vectors) {
  if (job.verdict->skip != 0) return;
  const AdamStep rule = shared_step(job, job.settings);
  update_vectors<Weight, Gradient, Moment, kUpdateWidth>(job, rule, 0, vectors);
  update_vectors<Weight, Gradient, Moment, 1>(job, rule, vectors * kUpdateWidth, job.count);
}

}  // namespace

void adam_on_cuda(const AdamJob& job, CudaStream stream) {
  const bool wide = aligned(job.weight) && aligned(job.gradient) && aligned(job.extra) &&
                    aligned(job.exp_avg) && aligned(job.exp_avg_sq);
  with_adam_formats(job, [&](auto weight, auto gradient, auto moment) {
    adam_update<decltype(weight), decltype(gradient), decltype(moment)>
        <<<block_count(job.count, kUpdateWidth, kMostUpdateBlocks), kThreads, 0, stream>>>(
            job, wide ? job.count / kUpdateWidth : 0);
  });
}

}  // namespace twinmem::detail
