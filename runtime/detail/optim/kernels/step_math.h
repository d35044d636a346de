#pragma once

#include <twinmem/runtime/detail/optim/kernels/jobs.h>

// The kernels that decide on a step, whatever its rule: the norms, and the verdict.
namespace twinmem::detail {

/// The sum of squares in fp64, in an order that depends on the count alone.
struct NormJob {
  static constexpr int kScratchCount = 1024;

  const void* gradient = nullptr;
  std::int64_t count = 0;
  Format format = Format::Fp32;
  double* scratch = nullptr;
  double* squared_norm = nullptr;
};

/// The squared norm that stands for a parameter without a gradient.
inline constexpr double kNoGradient = -1;

struct Judgement {
  Verdict* verdict = nullptr;
  /// One of each for every parameter.
  double* squared_norms = nullptr;
  std::int64_t* steps = nullptr;
  std::int64_t count = 0;
  /// Zero for no clipping.
  double max_norm = 0;
  /// Zero for a loss scale that stays.
  std::int64_t growth_interval = 0;
  /// A GradScaler's, or null.
  const float* outer_scale = nullptr;
};

TWINMEM_KERNEL_INLINE void add_up_norms(const Judgement& job) {
  double sum = 0;
  for (std::int64_t i = 0; i < job.count; ++i) {
    if (job.squared_norms[i] != kNoGradient) sum += job.squared_norms[i];
  }
  job.verdict->squared_norm = sum;
}

/// Decides on the step from the summed norm, counts it, and clears the norms for the next.
TWINMEM_KERNEL_INLINE void judge_step(const Judgement& job) {
  Verdict& verdict = *job.verdict;
  const double scale =
      double{verdict.loss_scale} * (job.outer_scale != nullptr ? *job.outer_scale : 1.0F);
  const double norm = sqrt(verdict.squared_norm) / scale;
  const bool finite = norm < 1e300;
  const double clip = job.max_norm / (norm + 1e-6);
  verdict.norm = static_cast<float>(norm);
  verdict.gradient_factor = static_cast<float>((job.max_norm > 0 && clip < 1 ? clip : 1) / scale);
  verdict.skip = finite ? 0 : 1;
  verdict.skipped_steps += verdict.skip;
  for (std::int64_t i = 0; i < job.count; ++i) {
    if (finite && job.squared_norms[i] != kNoGradient) ++job.steps[i];
    job.squared_norms[i] = kNoGradient;
  }
  if (job.growth_interval == 0) return;
  if (finite && ++verdict.finite_steps < job.growth_interval) return;
  verdict.finite_steps = 0;
  const float changed = verdict.loss_scale * (finite ? 2.0F : 0.5F);
  if (changed >= 0x1p-24F && changed <= 0x1p100F) verdict.loss_scale = changed;
}

void norm_on_cpu(const NormJob& job);
void norm_on_cuda(const NormJob& job, CudaStream stream);
void add_up_on_cpu(const Judgement& job);
void add_up_on_cuda(const Judgement& job, CudaStream stream);
void judge_on_cpu(const Judgement& job);
void judge_on_cuda(const Judgement& job, CudaStream stream);

}  // namespace twinmem::detail
