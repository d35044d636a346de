#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

// The number formats of the optimizer's kernels, for the CPU and for CUDA. All kernels are compiled
// without contraction into fused multiply-adds, and use only operations that IEEE 754 rounds
// exactly. That is what gives them the same bits on every processor.

#ifdef __CUDACC__
#define TWINMEM_KERNEL_INLINE __host__ __device__ __forceinline__
#else
#define TWINMEM_KERNEL_INLINE inline __attribute__((always_inline))
#endif

namespace twinmem::detail {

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

/// A hash, which turns a counter into random bits.
TWINMEM_KERNEL_INLINE std::uint32_t scramble(std::uint32_t bits) {
  bits = (bits ^ (bits >> 16)) * 0x85EBCA6BU;
  bits = (bits ^ (bits >> 13)) * 0xC2B2AE35U;
  return bits ^ (bits >> 16);
}

enum class Format : std::uint8_t { Fp32, Bf16, Fp16 };

/// Calls `visit` with a value of the format's type.
template <typename Visit>
void with_format(Format format, Visit visit) {
  if (format == Format::Fp32) visit(Fp32{});
  if (format == Format::Bf16) visit(Bf16{});
  if (format == Format::Fp16) visit(Fp16{});
}

}  // namespace twinmem::detail
