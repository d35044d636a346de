#include <array>
#include <numeric>

#include <twinmem/runtime/detail/optim/kernels/cpu_loops.h>
#include <twinmem/runtime/detail/optim/kernels/step_math.h>

namespace twinmem::detail {
namespace {

constexpr int kLanes = 16;

template <typename Gradient>
struct NormLoop {
  const NormJob& job;
  std::int64_t grain;

  TWINMEM_KERNEL_INLINE void operator()(std::int64_t begin, std::int64_t end) const {
    const auto* gradient = static_cast<const typename Gradient::Value*>(job.gradient);
    std::array<double, kLanes> sums{};
    std::int64_t i = begin;
    for (; i + kLanes <= end; i += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const double value = Gradient::load(gradient[i + lane]);
        sums[lane] += value * value;
      }
    }
    for (; i < end; ++i) {
      const double value = Gradient::load(gradient[i]);
      sums[0] += value * value;
    }
    job.scratch[begin / grain] = std::accumulate(sums.begin(), sums.end(), 0.0);
  }
};

}  // namespace

void norm_on_cpu(const NormJob& job) {
  const std::int64_t grain = std::max(kCpuGrain, job.count / NormJob::kScratchCount + 1);
  with_format(job.format,
              [&]<typename G>(G) { run_in_parallel(NormLoop<G>{job, grain}, job.count, grain); });
  *job.squared_norm = std::accumulate(job.scratch, job.scratch + divide_up(job.count, grain), 0.0);
}

void add_up_on_cpu(const Judgement& job) {
  add_up_norms(job);
}

void judge_on_cpu(const Judgement& job) {
  judge_step(job);
}

}  // namespace twinmem::detail
