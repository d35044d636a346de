#pragma once

// The arithmetic of Adam, for the CPU and for CUDA. Both compile it without contraction into fused
// multiply-adds, and it uses only operations that IEEE 754 rounds exactly, so both give the same
// bits.
#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define TWINMEM_KERNEL_INLINE __host__ __device__ __forceinline__
#else
#define TWINMEM_KERNEL_INLINE inline __attribute__((always_inline))
#endif

namespace twinmem::detail {

/// What a step captures of a parameter group.
struct Hyperparameters {
  double lr = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  bool decoupled_weight_decay = true;
  bool maximize = false;
};

/// What the gradients of a step decide together. It lives on the device, so that `step` need not
/// wait for it.
struct Verdict {
  double squared_norm = 0;
  std::int64_t skipped_steps = 0;
  /// Steps since the loss scale last changed.
  std::int64_t finite_steps = 0;
  float norm = 0;
  float loss_scale = 1;
  /// Unscales and clips.
  float gradient_factor = 1;
  std::int32_t skip = 0;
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

TWINMEM_KERNEL_INLINE std::uint32_t bits_of(float value) {
  std::uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

TWINMEM_KERNEL_INLINE float float_of(std::uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof bits);
  return value;
}

/// Processors differ in the NaN that they make, and one with all bits set would round to zero.
TWINMEM_KERNEL_INLINE std::uint32_t canonical_bits(float value) {
  return (bits_of(value) & 0x7FFFFFFFU) > 0x7F800000U ? 0x7FC00000U : bits_of(value);
}

// The formats. `load` widens a value. `join` and `split` go between a master weight and the weight
// with its extra part. `store` narrows a moment, with 16 random bits.

struct Fp32 {
  using Value = float;
  using Extra = std::uint8_t;
  static constexpr bool kHasExtra = false;

  static TWINMEM_KERNEL_INLINE float load(Value value) { return value; }
  static TWINMEM_KERNEL_INLINE float join(Value weight, Extra /*extra*/) { return weight; }
  static TWINMEM_KERNEL_INLINE void split(float master, Value& weight, Extra& /*extra*/) {
    weight = float_of(canonical_bits(master));
  }
  static TWINMEM_KERNEL_INLINE Value store(float value, std::uint32_t /*random*/) {
    return float_of(canonical_bits(value));
  }
};

/// The master is the weight plus a signed remainder in its 16 low bits. Ties round away from zero,
/// which is what makes the remainder fit.
struct Bf16 {
  using Value = std::uint16_t;
  using Extra = std::int16_t;
  static constexpr bool kHasExtra = true;

  static TWINMEM_KERNEL_INLINE float load(Value value) {
    return float_of(std::uint32_t{value} << 16);
  }
  static TWINMEM_KERNEL_INLINE float join(Value weight, Extra extra) {
    const std::uint32_t high = std::uint32_t{weight} << 16;
    const std::uint32_t bits = high + static_cast<std::uint32_t>(std::int32_t{extra});
    // Only a write that nobody announced can leave a negative remainder beside a zero.
    return float_of(((bits ^ high) >> 31) != 0 ? high : bits);
  }
  static TWINMEM_KERNEL_INLINE void split(float master, Value& weight, Extra& extra) {
    const std::uint32_t bits = canonical_bits(master);
    weight = static_cast<Value>((bits + 0x8000U) >> 16);
    extra = static_cast<Extra>(bits);
  }
  static TWINMEM_KERNEL_INLINE Value store(float value, std::uint32_t random) {
    return static_cast<Value>((canonical_bits(value) + random) >> 16);
  }
};

/// The master is whole. The conversions are written without branches, so that they vectorise.
struct Fp16 {
  using Value = std::uint16_t;
  using Extra = float;
  static constexpr bool kHasExtra = true;
  static constexpr std::uint32_t kBiasChange = (127U - 15U) << 23;

  static TWINMEM_KERNEL_INLINE float load(Value value) {
    const std::uint32_t size = value & 0x7FFFU;
    const std::uint32_t large = (size << 13) + (size >= 0x7C00U ? 2 * kBiasChange : kBiasChange);
    const std::uint32_t small =
        bits_of(static_cast<float>(static_cast<std::int32_t>(size)) * 0x1p-24F);
    return float_of((size < 0x400U ? small : large) | (std::uint32_t{value} & 0x8000U) << 16);
  }
  static TWINMEM_KERNEL_INLINE std::uint32_t round(float value) {
    const std::uint32_t size = bits_of(value) & 0x7FFFFFFFU;
    const std::uint32_t normal = (size - kBiasChange + 0xFFFU + ((size >> 13) & 1U)) >> 13;
    // Beside 0.5, a float's last place is worth as much as the smallest half.
    const std::uint32_t small = bits_of(float_of(size) + 0.5F) - 0x3F000000U;
    const std::uint32_t huge = size > 0x7F800000U ? 0x7E00U : 0x7C00U;
    const std::uint32_t finite = size < 0x38800000U ? small : normal;
    return (size >= 0x47800000U ? huge : finite) | ((bits_of(value) >> 16) & 0x8000U);
  }
  /// A weight that is not its master's rounding was written from outside, and wins.
  static TWINMEM_KERNEL_INLINE float join(Value weight, Extra extra) {
    const float widened = load(weight);
    return round(extra) == weight ? extra : widened;
  }
  static TWINMEM_KERNEL_INLINE void split(float master, Value& weight, Extra& extra) {
    extra = float_of(canonical_bits(master));
    weight = static_cast<Value>(round(extra));
  }
};

TWINMEM_KERNEL_INLINE std::uint32_t scramble(std::uint32_t bits) {
  bits = (bits ^ (bits >> 16)) * 0x85EBCA6BU;
  bits = (bits ^ (bits >> 13)) * 0xC2B2AE35U;
  return bits ^ (bits >> 16);
}

TWINMEM_KERNEL_INLINE double power(double base, std::int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 == 1) result *= base;
  }
  return result;
}

/// The update of one tensor in one step.
class Rule {
 public:
  TWINMEM_KERNEL_INLINE Rule(const Hyperparameters& group, const Verdict& verdict,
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

  /// `index` is the element's place in its tensor. With the step it fixes the random bits.
  template <typename Weight, typename Gradient, typename Moment>
  TWINMEM_KERNEL_INLINE void apply(std::uint32_t index, typename Weight::Value& weight,
                                   typename Weight::Extra& extra,
                                   typename Gradient::Value raw_gradient,
                                   typename Moment::Value& exp_avg,
                                   typename Moment::Value& exp_avg_sq) const {
    const float master = Weight::join(weight, extra);
    const float gradient = Gradient::load(raw_gradient) * factor_ + penalty_ * master;
    const float first = Moment::load(exp_avg) + (gradient - Moment::load(exp_avg)) * gain1_;
    const float second = Moment::load(exp_avg_sq) * beta2_ + gain2_ * gradient * gradient;
    Weight::split(master * shrink_ - step_size_ * first / (sqrtf(second) * unbias2_ + eps_), weight,
                  extra);
    const std::uint32_t random = scramble(index * 0x9E3779B1U + key_);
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

}  // namespace twinmem::detail
