#pragma once

#include <cstdint>
#include <span>

// Turns Adam's state from one form into another, on the CPU. All round to nearest.
namespace twinmem::detail {

struct WideMoments {
  std::span<float> first;
  std::span<float> second;
};

struct CodedMoments {
  std::int8_t* first_codes = nullptr;
  std::uint8_t* second_codes = nullptr;
  std::uint32_t* scales = nullptr;
};

/// The first element is the first of its block.
void encode_moments(const WideMoments& from, const CodedMoments& to);
/// The first element is at `place_in_block`.
void decode_moments(const CodedMoments& from, std::int64_t place_in_block, const WideMoments& to);

/// The remainders of bf16 weights.
void narrow_remainders(std::span<const std::int16_t> from, std::int8_t* to);
void widen_remainders(std::span<const std::int8_t> from, std::int16_t* to);
/// The masters and remainders of fp16 weights.
void masters_to_remainders(std::span<const float> from, std::int8_t* to);
void remainders_to_masters(std::span<const std::int8_t> from, const std::uint16_t* weights,
                           float* to);

}  // namespace twinmem::detail
