#pragma once

#include <twinmem/runtime/detail/optim/kernels/jobs.h>

// The arithmetic of Adam, which the CPU and CUDA kernels share.
namespace twinmem::detail {

struct AdamSettings {
  double lr = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  bool decoupled_weight_decay = true;
  bool maximize = false;
};

struct AdamJob : UpdateJob {
  /// The remainder of a bf16 weight, the master of an fp16 one, or null.
  void* extra = nullptr;
  void* exp_avg = nullptr;
  void* exp_avg_sq = nullptr;
  /// It is fp32 or bf16.
  Format moment_format = Format::Fp32;
  AdamSettings settings;
};

void adam_on_cpu(const AdamJob& job);
void adam_on_cuda(const AdamJob& job, CudaStream stream);

/// Calls `visit` with values of the format types of the weight, the gradient and the moments.
template <typename Visit>
void with_adam_formats(const AdamJob& job, Visit visit) {
  with_formats(job, [&](auto weight, auto gradient) {
    if (job.moment_format == Format::Fp32) visit(weight, gradient, Fp32{});
    if (job.moment_format == Format::Bf16) visit(weight, gradient, Bf16{});
  });
}

TWINMEM_KERNEL_INLINE double power(double base, std::int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 == 1) result *= base;
  }
  return result;
}

/// The factors of one tensor's update in one step, and the update of one element.
class AdamStep {
 public:
  TWINMEM_KERNEL_INLINE AdamStep(const AdamSettings& group, const Verdict& verdict,
                                 std::int64_t step, std::uint32_t seed)
      : factor_(group.maximize ? -verdict.gradient_factor : verdict.gradient_factor),
        penalty_(static_cast<float>(group.decoupled_weight_decay ? 0 : group.weight_decay)),
        shrink_(static_cast<float>(group.decoupled_weight_decay ? 1 - group.lr * group.weight_decay
                                                                : 1)),
        gain1_(static_cast<float>(1 - group.beta1)),
        beta2_(static_cast<float>(group.beta2)),
        gain2_(static_cast<float>(1 - group.beta2)),
        step_size_(static_cast<float>(group.lr / (1 - power(group.beta1, step)))),
        unbias2_(static_cast<float>(1 / sqrt(1 - power(group.beta2, step)))),
        eps_(static_cast<float>(group.eps)),
        key_(scramble(scramble(seed) + static_cast<std::uint32_t>(step))) {}

  /// Updates both moments, and returns the new master.
  TWINMEM_KERNEL_INLINE float advance(float master, float raw_gradient, float& first,
                                      float& second) const {
    const float gradient = raw_gradient * factor_ + penalty_ * master;
    first = first + (gradient - first) * gain1_;
    second = second * beta2_ + gain2_ * gradient * gradient;
    return master * shrink_ - step_size_ * first / (sqrtf(second) * unbias2_ + eps_);
  }

  /// `index` is the element's place in its tensor. With the step it fixes the random bits.
  [[nodiscard]] TWINMEM_KERNEL_INLINE std::uint32_t random_bits(std::uint32_t index) const {
    return scramble(index * 0x9E3779B1U + key_);
  }

  template <typename Weight, typename Gradient, typename Moment>
  TWINMEM_KERNEL_INLINE void apply(std::uint32_t index, typename Weight::Value& weight,
                                   typename Weight::Extra& extra,
                                   typename Gradient::Value raw_gradient,
                                   typename Moment::Value& exp_avg,
                                   typename Moment::Value& exp_avg_sq) const {
    float first = Moment::load(exp_avg);
    float second = Moment::load(exp_avg_sq);
    Weight::split(advance(Weight::join(weight, extra), Gradient::load(raw_gradient), first, second),
                  weight, extra);
    const std::uint32_t random = random_bits(index);
    exp_avg = Moment::store(first, random & 0xFFFFU);
    exp_avg_sq = Moment::store(second, random >> 16);
  }

 private:
  float factor_;
  float penalty_;
  float shrink_;
  float gain1_;
  float beta2_;
  float gain2_;
  float step_size_;
  float unbias2_;
  float eps_;
  std::uint32_t key_;
};

#ifdef __CUDACC__
/// The factors take some fp64, which is slow on most cards, so one thread works them out.
__device__ inline AdamStep shared_step(const UpdateJob& job, const AdamSettings& settings) {
  __shared__ alignas(AdamStep) char shared[sizeof(AdamStep)];
  if (threadIdx.x == 0)
    *reinterpret_cast<AdamStep*>(shared) = AdamStep(settings, *job.verdict, *job.step, job.seed);
  __syncthreads();
  return *reinterpret_cast<const AdamStep*>(shared);
}
#endif

}  // namespace twinmem::detail
