#pragma once

#include <twinmem/runtime/detail/optim/kernels/formats.h>

// Note [Eight-bit state]
// ~~~~~~~~~~~~~~~~~~~~~~
// A moment's *code* counts steps in the bits of a float, upwards from the base of its block:
//
//     bits = base + (code << shift)        and the code 0 stands for zero
//
// A float's bits grow with its logarithm, so all values of a block have about the same relative
// precision, and coding takes no root, logarithm or table. These choices keep updates in bounds:
//
// - The top code is the block's largest value. The shift is the least at which the codes also reach
//   its smallest second moment. So a usual block has steps of 2%, and one whose gradients differ a
//   millionfold has steps of 19%.
// - Below that range a second moment is rounded *up*, and a first moment down to zero. Both shorten
//   an update. A second moment that rounded to zero would make it run away.
// - Rounding is stochastic, since a decay of 0.999 is far less than a step. The base is a multiple
//   of the step, so a value that has not changed is not rounded again when the base moves.
//
// A block's scales follow from its largest and smallest values, which no order of work changes.
// Saved state holds these codes, so their meaning is part of its format.
namespace twinmem::detail {

/// The elements that share their scales.
inline constexpr std::int32_t kCodeBlock = 128;

/// std::min and std::max are not for the device.
template <typename T>
TWINMEM_KERNEL_INLINE T lesser(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
TWINMEM_KERNEL_INLINE T greater(T a, T b) {
  return a < b ? b : a;
}

TWINMEM_KERNEL_INLINE std::uint32_t magnitude_bits(float value) {
  return bits_of(value) & 0x7FFFFFFFU;
}

/// What decides a block's scales, as the bits of floats.
struct Extremes {
  std::uint32_t most_first = 0;
  std::uint32_t most_second = 0;
  /// One less than the least second moment. A zero wraps around, and so does not count.
  std::uint32_t below_second = ~0U;

  /// `second` is not negative, nor a negative zero.
  TWINMEM_KERNEL_INLINE void add(float first, float second) {
    most_first = greater(most_first, magnitude_bits(first));
    most_second = greater(most_second, bits_of(second));
    below_second = lesser(below_second, bits_of(second) - 1);
  }
};

/// The codes of one block's two moments.
class BlockCodes {
 public:
  /// The random bits that round to nearest.
  static constexpr std::uint32_t kHalf8 = 0x80;
  static constexpr std::uint32_t kHalf16 = 0x8000;

  /// Each half of `scales` is the top of a base, with its shift in the two bits that this leaves.
  TWINMEM_KERNEL_INLINE explicit BlockCodes(std::uint32_t scales)
      : first_base_(scales << 16 & kBaseMask),
        first_shift_(kLeastFirstShift + (scales & 3U)),
        second_base_(scales & kBaseMask),
        second_shift_(kLeastSecondShift + (scales >> 16 & 3U)) {}

  TWINMEM_KERNEL_INLINE explicit BlockCodes(const Extremes& block) {
    const std::uint32_t span = finite(block.most_second) - finite(block.below_second + 1);
    // First moments spread half as far as their squares, and then some, since they cross zero.
    // Steps of over 19% would cost the large ones more than the small ones could gain.
    const std::uint32_t first_span = span / 2 + 9 * kOctave;
    first_shift_ = kLeastFirstShift + (first_span > (kTopFirst - 1) << kLeastFirstShift ? 1 : 0);
    second_shift_ = kLeastSecondShift + doublings(span, (kTopSecond - 2) << kLeastSecondShift);
    first_base_ = base_under(block.most_first, kTopFirst, first_shift_, kLeastFirstBase);
    second_base_ = base_under(block.most_second, kTopSecond, second_shift_, kLeastSecondBase);
  }

  [[nodiscard]] TWINMEM_KERNEL_INLINE std::uint32_t scales() const {
    return second_base_ | (second_shift_ - kLeastSecondShift) << 16 | first_base_ >> 16 |
           (first_shift_ - kLeastFirstShift);
  }

  [[nodiscard]] TWINMEM_KERNEL_INLINE float first(std::int32_t code) const {
    const auto steps = static_cast<std::uint32_t>(code < 0 ? -code : code);
    const std::uint32_t sign = static_cast<std::uint32_t>(code) & 0x80000000U;
    return float_of(code == 0 ? 0 : (first_base_ + (steps << first_shift_)) | sign);
  }
  [[nodiscard]] TWINMEM_KERNEL_INLINE float second(std::uint32_t code) const {
    return float_of(code == 0 ? 0 : second_base_ + (code << second_shift_));
  }

  [[nodiscard]] TWINMEM_KERNEL_INLINE std::int8_t first_code(float value,
                                                             std::uint32_t random8) const {
    const std::uint32_t bits = finite(magnitude_bits(value)) + (random8 << (first_shift_ - 8));
    const std::int32_t steps =
        greater(static_cast<std::int32_t>(bits - first_base_) >> first_shift_, 0);
    return static_cast<std::int8_t>(value < 0 ? -steps : steps);
  }
  [[nodiscard]] TWINMEM_KERNEL_INLINE std::uint8_t second_code(float value,
                                                               std::uint32_t random16) const {
    const auto size = static_cast<std::int32_t>(finite(bits_of(value)));
    const std::uint32_t bits = size + (random16 << (second_shift_ - 16));
    const std::int32_t steps = static_cast<std::int32_t>(bits - second_base_) >> second_shift_;
    // The last bound keeps a zero.
    return static_cast<std::uint8_t>(lesser(greater(steps, 1), size));
  }

 private:
  static constexpr std::uint32_t kOctave = 1U << 23;
  static constexpr std::uint32_t kBaseMask = 0xFFFC0000U;
  static constexpr std::uint32_t kTopFirst = 127;
  static constexpr std::uint32_t kTopSecond = 255;
  static constexpr std::uint32_t kLeastFirstShift = 20;
  static constexpr std::uint32_t kLeastSecondShift = 18;
  /// 2^-80 and 2^-120. A moment that decays for ever never becomes a denormal, which is slow.
  static constexpr std::int32_t kLeastFirstBase = (127 - 80) << 23;
  static constexpr std::int32_t kLeastSecondBase = (127 - 120) << 23;

  /// Infinity and every NaN count as 2^126, so that no code overflows.
  static TWINMEM_KERNEL_INLINE std::uint32_t finite(std::uint32_t bits) {
    return lesser(bits, 0x7E800000U);
  }
  /// How often, up to three times, `reach` must double to cover `span`.
  static TWINMEM_KERNEL_INLINE std::uint32_t doublings(std::uint32_t span, std::uint32_t reach) {
    return (span > reach ? 1 : 0) + (span > 2 * reach ? 1 : 0) + (span > 4 * reach ? 1 : 0);
  }
  static TWINMEM_KERNEL_INLINE std::uint32_t base_under(std::uint32_t most, std::uint32_t top_code,
                                                        std::uint32_t shift, std::int32_t least) {
    const std::uint32_t top = (finite(most) + (1U << shift) - 1) >> shift;
    return greater(static_cast<std::int32_t>((top - top_code) << shift), least);
  }

  std::uint32_t first_base_ = 0;
  std::uint32_t first_shift_ = 0;
  std::uint32_t second_base_ = 0;
  std::uint32_t second_shift_ = 0;
};

/// A master that is a weight and one more byte: 256ths of the weight's last place. `split` rounds
/// with 8 random bits, so that steps far below that still add up. An fp32 weight has no such byte.
template <typename Weight>
struct ByteMaster {
  static TWINMEM_KERNEL_INLINE float join(float weight, std::int8_t /*remainder*/) {
    return weight;
  }
  static TWINMEM_KERNEL_INLINE void split(float master, std::uint32_t /*random8*/, float& weight,
                                          std::int8_t& /*remainder*/) {
    weight = float_of(canonical_bits(master));
  }
};

template <>
struct ByteMaster<Bf16> {
  static TWINMEM_KERNEL_INLINE float join(Bf16::Value weight, std::int8_t remainder) {
    return Bf16::join(weight, static_cast<Bf16::Extra>(remainder * 256));
  }
  static TWINMEM_KERNEL_INLINE void split(float master, std::uint32_t random8, Bf16::Value& weight,
                                          std::int8_t& remainder) {
    const std::uint32_t bits = canonical_bits(master) + random8;
    weight = static_cast<Bf16::Value>((bits + 0x8000U) >> 16);
    remainder = static_cast<std::int8_t>(bits >> 8);
  }
};

template <>
struct ByteMaster<Fp16> {
  /// The exponent's bits of a 256th of the last place.
  static TWINMEM_KERNEL_INLINE std::uint32_t unit_bits(Fp16::Value weight) {
    return (greater((std::uint32_t{weight} >> 10) & 31U, 1U) + 127U - 15U - 18U) << 23;
  }
  static TWINMEM_KERNEL_INLINE float join(Fp16::Value weight, std::int8_t remainder) {
    return Fp16::load(weight) + static_cast<float>(remainder) * float_of(unit_bits(weight));
  }
  static TWINMEM_KERNEL_INLINE void split(float master, std::uint32_t random8, Fp16::Value& weight,
                                          std::int8_t& remainder) {
    weight = static_cast<Fp16::Value>(Fp16::round(float_of(canonical_bits(master))));
    const float units = (master - Fp16::load(weight)) * float_of((254U << 23) - unit_bits(weight));
    const float finite = (weight & 0x7C00U) == 0x7C00U ? 0.0F : units;
    const std::int32_t rounded =
        (static_cast<std::int32_t>(finite * 256) + static_cast<std::int32_t>(random8)) >> 8;
    // Half a place would be a tie, which could move the weight without an update.
    remainder = static_cast<std::int8_t>(lesser(greater(rounded, -127), 127));
  }
};

}  // namespace twinmem::detail
