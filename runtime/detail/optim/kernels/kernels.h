#pragma once

#include <cstdint>
#include <string>

#include <twinmem/runtime/detail/optim/kernels/adam_math.h>
#include <twinmem/stateful_tensor/export.h>

namespace twinmem::detail {

enum class Format : std::uint8_t { Fp32, Bf16, Fp16 };

/// The update of a run of elements. All pointers must be usable by whatever runs it.
struct UpdateJob {
  void* weight = nullptr;
  const void* gradient = nullptr;
  /// The remainder of a bf16 weight, the master of an fp16 one, or null.
  void* extra = nullptr;
  void* exp_avg = nullptr;
  void* exp_avg_sq = nullptr;
  std::int64_t count = 0;
  /// The place of the first element in its tensor.
  std::int64_t first = 0;
  Format weight_format = Format::Fp32;
  /// The weight's, or fp32.
  Format gradient_format = Format::Fp32;
  /// fp32 or bf16.
  Format moment_format = Format::Fp32;

  Hyperparameters group;
  const Verdict* verdict = nullptr;
  const std::int64_t* step = nullptr;
  std::uint32_t seed = 0;
};

/// The sum of squares in fp64, in an order that depends on the count alone.
struct NormJob {
  static constexpr int kScratchCount = 1024;

  const void* gradient = nullptr;
  std::int64_t count = 0;
  Format format = Format::Fp32;
  double* scratch = nullptr;
  double* squared_norm = nullptr;
};

/// Calls `visit` with a value of the format's type.
template <typename Visit>
void with_format(Format format, Visit visit) {
  if (format == Format::Fp32) visit(Fp32{});
  if (format == Format::Bf16) visit(Bf16{});
  if (format == Format::Fp16) visit(Fp16{});
}

/// Calls `visit` with values of the types of the weight, the gradient and the moments.
template <typename Visit>
void with_formats(const UpdateJob& job, Visit visit) {
  with_format(job.weight_format, [&](auto weight) {
    const auto with_gradient = [&](auto gradient) {
      if (job.moment_format == Format::Fp32) visit(weight, gradient, Fp32{});
      if (job.moment_format == Format::Bf16) visit(weight, gradient, Bf16{});
    };
    if (job.gradient_format == Format::Fp32) {
      with_gradient(Fp32{});
    } else {
      with_gradient(weight);
    }
  });
}

/// The optimizer's kernels for one kind of device. They run in the order of its current stream.
class Kernels {
 public:
  virtual ~Kernels() = default;
  virtual void update(const UpdateJob& job) const = 0;
  virtual void measure(const NormJob& job) const = 0;
  virtual void add_up(const Judgement& job) const = 0;
  virtual void judge(const Judgement& job) const = 0;
};

/// These run at once, on up to `cpu_thread_count()` threads, and never throw.
const Kernels& cpu_kernels();
/// For the current device. In a build without CUDA it throws DeviceError.
const Kernels& cuda_kernels();

/// The instructions in use: "avx512", "avx2" or "portable". TWINMEM_SIMD can ask for less than the
/// processor has.
TWINMEM_API std::string simd_level();
/// Uses no more than `level` from now on. Throws InvalidArgumentError for an unknown name.
TWINMEM_API void limit_simd(const std::string& level);

}  // namespace twinmem::detail
