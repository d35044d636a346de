#pragma once

#include <cstddef>
#include <cstdint>

#include <twinmem/runtime/detail/optim/kernels/formats.h>

struct CUstream_st;

// What every update kernel is given. nvcc compiles this file too, so it includes no PyTorch header.
namespace twinmem::detail {

/// `cudaStream_t`, without CUDA's headers.
using CudaStream = CUstream_st*;

inline constexpr std::size_t kMostStateParts = 6;

/// What the gradients of a step decide together. It lives on the device, so that `step` need not
/// wait for it.
struct Verdict {
  double squared_norm = 0;
  std::int64_t skipped_steps = 0;
  /// Steps since the loss scale last changed.
  std::int64_t finite_steps = 0;
  float norm = 0;
  float loss_scale = 1;
  /// Multiplying a gradient by this both unscales and clips it.
  float gradient_factor = 1;
  /// If it is not zero, a kernel must change nothing.
  std::int32_t skip = 0;
};

/// The update of a run of one tensor's elements. Each pointer is to the first of that run, in
/// memory that whatever runs the job can address.
struct UpdateJob {
  void* weight = nullptr;
  const void* gradient = nullptr;
  /// In the order of `UpdateRule::parts`.
  void* state[kMostStateParts] = {};
  std::int64_t count = 0;
  /// The place of the run's first element in its tensor.
  std::int64_t first = 0;
  Format weight_format = Format::Fp32;
  /// It is the weight's, or fp32.
  Format gradient_format = Format::Fp32;
  const Verdict* verdict = nullptr;
  /// The tensor's step count, this step included.
  const std::int64_t* step = nullptr;
  /// For random bits. Each tensor has its own.
  std::uint32_t seed = 0;
  /// If the tensor is one rank's share of a weight, the place of its first element in that.
  std::int64_t share_begin = 0;
};

/// Calls `visit` with values of the format types of the job's weight and gradient.
template <typename Visit>
void with_formats(const UpdateJob& job, Visit visit) {
  with_format(job.weight_format, [&](auto weight) {
    if (job.gradient_format == Format::Fp32) {
      visit(weight, Fp32{});
    } else {
      visit(weight, weight);
    }
  });
}

}  // namespace twinmem::detail
