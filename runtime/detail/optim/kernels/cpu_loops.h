#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include <absl/functional/function_ref.h>

#include <twinmem/runtime/detail/optim/kernels/formats.h>
#include <twinmem/stateful_tensor/detail/base/rounding.h>
#include <twinmem/stateful_tensor/export.h>

#ifdef __x86_64__
#define TWINMEM_TARGET(features) __attribute__((target(features)))
#else
#define TWINMEM_TARGET(features)
#endif

/// No turn of the loop that follows depends on another, although its pointers might overlap.
#ifdef __clang__
#define TWINMEM_INDEPENDENT
#else
#define TWINMEM_INDEPENDENT _Pragma("GCC ivdep")
#endif

// Runs a kernel's loop on the CPU's threads, with the widest instructions that it has.
namespace twinmem::detail {

/// The elements that a thread takes at a time.
inline constexpr std::int64_t kCpuGrain = 1 << 16;

/// The processor's own prefetch stops at each page, which leaves a core waiting for memory most
/// of the time while the link is busy too. So each stretch of elements asks for one this far on.
inline constexpr std::int32_t kPrefetchAhead = 1024;

/// Asks for `Count` elements in the second level of the cache.
template <std::size_t Count, typename Value>
TWINMEM_KERNEL_INLINE void prefetch_stretch(const Value* first) {
  constexpr std::size_t kCacheLineBytes = 64;
  for (std::size_t i = 0; i < Count; i += kCacheLineBytes / sizeof(Value))
    __builtin_prefetch(first + i, 0, 2);
}

enum class Simd : std::uint8_t { Portable, Avx2, Avx512 };

/// The instructions in use. TWINMEM_SIMD can ask for less than the processor has. If it names no
/// level, the first call throws InvalidArgumentError.
Simd chosen_simd();
/// "avx512", "avx2" or "portable".
TWINMEM_API std::string simd_level();
/// Uses no more than `level` from now on. Throws InvalidArgumentError for an unknown name.
TWINMEM_API void limit_simd(const std::string& level);

/// The threads of a CPU update: this rank's cores, less one or two for the launching and autograd
/// threads. OMP_NUM_THREADS plays no part, since torchrun sets it to 1.
TWINMEM_API int cpu_thread_count();

/// Calls `work`, which must not throw, for each of `count` tasks on those threads. It runs in the
/// default floating-point mode, since flushing denormals would give other bits than a GPU does.
void for_each_task(std::int64_t count, absl::FunctionRef<void(std::int64_t)> work);

// The loop is inlined into each of these, and so vectorised for its instructions.
template <typename Loop>
TWINMEM_TARGET("avx512f,avx512bw,avx512vl,avx512dq")
void run_avx512(const Loop& loop, std::int64_t begin, std::int64_t end) {
  loop(begin, end);
}

template <typename Loop>
TWINMEM_TARGET("avx2")
void run_avx2(const Loop& loop, std::int64_t begin, std::int64_t end) {
  loop(begin, end);
}

/// Calls `loop(begin, end)`, which must be TWINMEM_KERNEL_INLINE, for each `grain` of `count`.
template <typename Loop>
void run_in_parallel(const Loop& loop, std::int64_t count, std::int64_t grain = kCpuGrain) {
  const Simd level = chosen_simd();
  for_each_task(divide_up(count, grain), [&](std::int64_t task) {
    const std::int64_t end = std::min(count, (task + 1) * grain);
    if (level == Simd::Avx512) run_avx512(loop, task * grain, end);
    if (level == Simd::Avx2) run_avx2(loop, task * grain, end);
    if (level == Simd::Portable) loop(task * grain, end);
  });
}

}  // namespace twinmem::detail
