#pragma once

#include <twinmem/runtime/detail/optim/kernels/adam_math.h>
#include <twinmem/runtime/detail/optim/kernels/codes.h>

// Adam on 8-bit state, which the CPU and CUDA kernels share. See Note [Eight-bit state].
namespace twinmem::detail {

/// It starts at a whole block. Only the tensor's last block may be short.
struct Adam8bitJob : UpdateJob {
  /// Null for an fp32 weight.
  std::int8_t* remainders = nullptr;
  std::int8_t* first_codes = nullptr;
  std::uint8_t* second_codes = nullptr;
  std::uint32_t* scales = nullptr;
  AdamSettings settings;
};

void adam8bit_on_cpu(const Adam8bitJob& job);
void adam8bit_on_cuda(const Adam8bitJob& job, CudaStream stream);

/// The random bits of a block's elements are one hash, turned further for each. Each element still
/// gets new, even bits at each step, and that is all that rounding without bias needs.
class BlockRandom {
 public:
  /// `element` is any of the block's, counted from the start of the job.
  TWINMEM_KERNEL_INLINE BlockRandom(const AdamStep& step, const UpdateJob& job,
                                    std::int64_t element)
      : bits_(step.random_bits(static_cast<std::uint32_t>(
            static_cast<std::uint64_t>(job.share_begin + job.first + element) / kCodeBlock))) {}

  [[nodiscard]] TWINMEM_KERNEL_INLINE std::uint32_t at(std::uint32_t place_in_block) const {
    return bits_ + place_in_block * 0x9E3779B1U;
  }

 private:
  std::uint32_t bits_;
};

/// An element between the two passes over its block. The first updates it and finds the block's
/// extremes, and the second codes its moments with the scales that follow from those.
struct Uncoded {
  float first;
  float second;
  /// 16 bits for the second moment, 8 for the first, and 8 for the master.
  std::uint32_t random;

  /// The weight is updated from the moments as they are before rounding.
  template <typename Weight>
  TWINMEM_KERNEL_INLINE void update(const AdamStep& step, float gradient,
                                    typename Weight::Value& weight, std::int8_t& remainder) {
    const float master =
        step.advance(ByteMaster<Weight>::join(weight, remainder), gradient, first, second);
    ByteMaster<Weight>::split(master, random & 0xFFU, weight, remainder);
  }

  TWINMEM_KERNEL_INLINE void code(const BlockCodes& codes, std::int8_t& first_code,
                                  std::uint8_t& second_code) const {
    first_code = codes.first_code(first, (random >> 8) & 0xFFU);
    second_code = codes.second_code(second, random >> 16);
  }
};

}  // namespace twinmem::detail
