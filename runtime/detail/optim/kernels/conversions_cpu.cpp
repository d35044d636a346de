#include <algorithm>

#include <twinmem/runtime/detail/optim/kernels/codes.h>
#include <twinmem/runtime/detail/optim/kernels/conversions.h>

namespace twinmem::detail {

void encode_moments(const WideMoments& from, const CodedMoments& to) {
  for (std::size_t begin = 0; begin < from.first.size(); begin += kCodeBlock) {
    const std::size_t end = std::min(begin + kCodeBlock, from.first.size());
    Extremes extremes;
    for (std::size_t i = begin; i < end; ++i) extremes.add(from.first[i], fabsf(from.second[i]));
    const BlockCodes codes(extremes);
    for (std::size_t i = begin; i < end; ++i) {
      to.first_codes[i] = codes.first_code(from.first[i], BlockCodes::kHalf8);
      to.second_codes[i] = codes.second_code(fabsf(from.second[i]), BlockCodes::kHalf16);
    }
    to.scales[begin / kCodeBlock] = codes.scales();
  }
}

void decode_moments(const CodedMoments& from, std::int64_t place_in_block, const WideMoments& to) {
  for (std::size_t i = 0; i < to.first.size(); ++i) {
    const BlockCodes codes(from.scales[(place_in_block + i) / kCodeBlock]);
    to.first[i] = codes.first(from.first_codes[i]);
    to.second[i] = codes.second(from.second_codes[i]);
  }
}

void narrow_remainders(std::span<const std::int16_t> from, std::int8_t* to) {
  // The weight must stay as it is, so nothing carries into it.
  std::ranges::transform(from, to, [](std::int16_t wide) {
    return static_cast<std::int8_t>(std::min((wide + 128) >> 8, 127));
  });
}

void widen_remainders(std::span<const std::int8_t> from, std::int16_t* to) {
  std::ranges::transform(
      from, to, [](std::int8_t narrow) { return static_cast<std::int16_t>(narrow * 256); });
}

void masters_to_remainders(std::span<const float> from, std::int8_t* to) {
  for (std::size_t i = 0; i < from.size(); ++i) {
    Fp16::Value weight = 0;
    ByteMaster<Fp16>::split(from[i], BlockCodes::kHalf8, weight, to[i]);
  }
}

void remainders_to_masters(std::span<const std::int8_t> from, const std::uint16_t* weights,
                           float* to) {
  for (std::size_t i = 0; i < from.size(); ++i) to[i] = ByteMaster<Fp16>::join(weights[i], from[i]);
}

}  // namespace twinmem::detail
