#include <algorithm>
#include <array>
#include <atomic>
#include <cfenv>
#include <cstdlib>
#include <numeric>

#include <twinmem/runtime/detail/optim/kernels/cpu_threads.h>
#include <twinmem/runtime/detail/optim/kernels/kernels.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/rounding.h>

#ifdef __x86_64__
#define TWINMEM_TARGET(features) __attribute__((target(features)))
#else
#define TWINMEM_TARGET(features)
#endif

namespace twinmem::detail {
namespace {

constexpr std::array kSimdNames = {"portable", "avx2", "avx512"};
/// The elements that a thread takes at a time.
constexpr std::int64_t kGrain = 1 << 16;
constexpr int kLanes = 16;
/// The processor's own prefetch stops at each page, which leaves a core waiting for memory most
/// of the time while the link is busy too. So each stretch of elements asks for one further on.
constexpr std::int32_t kStretch = 64;
constexpr std::int32_t kAhead = 1024;
constexpr std::size_t kCacheLineBytes = 64;

int best_simd() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq")) {
    return 2;
  }
  if (__builtin_cpu_supports("avx2")) return 1;
#endif
  return 0;
}

int simd_within(const std::string& level) {
  const auto* found = std::find(kSimdNames.begin(), kSimdNames.end(), level);
  if (found == kSimdNames.end()) {
    fail<InvalidArgumentError>("TWINMEM_SIMD is avx512, avx2 or portable, not \"", level, "\"");
  }
  return std::min(best_simd(), static_cast<int>(found - kSimdNames.begin()));
}

std::atomic<int>& chosen_simd() {
  static std::atomic<int> level = [] {
    const char* asked = std::getenv("TWINMEM_SIMD");
    return asked != nullptr && *asked != '\0' ? simd_within(asked) : best_simd();
  }();
  return level;
}

// One loop, which is inlined into each of these and vectorised for its instructions.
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

template <typename Loop>
void run_in_parallel(const Loop& loop, std::int64_t count, std::int64_t grain) {
  const int level = chosen_simd();
  for_each_part(divide_up(count, grain), [&](std::int64_t part) {
    // A thread that flushes denormals would give other bits than the GPU.
    std::fenv_t callers;
    std::fegetenv(&callers);
    std::fesetenv(FE_DFL_ENV);  // NOLINT(performance-no-int-to-ptr)
    const std::int64_t end = std::min(count, (part + 1) * grain);
    if (level == 2) run_avx512(loop, part * grain, end);
    if (level == 1) run_avx2(loop, part * grain, end);
    if (level == 0) loop(part * grain, end);
    std::fesetenv(&callers);
  });
}

/// Into the second level of the cache.
template <typename Value>
TWINMEM_KERNEL_INLINE void prefetch_stretch(const Value* first) {
  for (std::size_t i = 0; i < kStretch; i += kCacheLineBytes / sizeof(Value))
    __builtin_prefetch(first + i, 0, 2);
}

template <typename Weight, typename Gradient, typename Moment>
class Arrays {
 public:
  explicit Arrays(const UpdateJob& job)
      : first_(job.first),
        weight_(static_cast<typename Weight::Value*>(job.weight)),
        extra_(static_cast<typename Weight::Extra*>(job.extra)),
        gradient_(static_cast<const typename Gradient::Value*>(job.gradient)),
        exp_avg_(static_cast<typename Moment::Value*>(job.exp_avg)),
        exp_avg_sq_(static_cast<typename Moment::Value*>(job.exp_avg_sq)) {}

  TWINMEM_KERNEL_INLINE void prefetch(std::int64_t begin) const {
    prefetch_stretch(weight_ + begin);
    if constexpr (Weight::kHasExtra) prefetch_stretch(extra_ + begin);
    prefetch_stretch(gradient_ + begin);
    prefetch_stretch(exp_avg_ + begin);
    prefetch_stretch(exp_avg_sq_ + begin);
  }

  TWINMEM_KERNEL_INLINE void update(const Rule& rule, std::int64_t begin,
                                    std::int32_t count) const {
    const auto first = static_cast<std::uint32_t>(first_ + begin);
#ifndef __clang__
#pragma GCC ivdep
#endif
    for (std::int32_t i = 0; i < count; ++i) {
      const std::int64_t at = begin + i;
      typename Weight::Extra none{};
      rule.apply<Weight, Gradient, Moment>(first + i, weight_[at],
                                           Weight::kHasExtra ? extra_[at] : none, gradient_[at],
                                           exp_avg_[at], exp_avg_sq_[at]);
    }
  }

 private:
  std::int64_t first_;
  typename Weight::Value* weight_;
  typename Weight::Extra* extra_;
  const typename Gradient::Value* gradient_;
  typename Moment::Value* exp_avg_;
  typename Moment::Value* exp_avg_sq_;
};

template <typename Weight, typename Gradient, typename Moment>
struct UpdateLoop {
  const UpdateJob& job;

  TWINMEM_KERNEL_INLINE void operator()(std::int64_t begin, std::int64_t end) const {
    const Rule rule(job.group, *job.verdict, *job.step, job.seed);
    const Arrays<Weight, Gradient, Moment> arrays(job);
    for (; begin + kAhead + kStretch <= end; begin += kStretch) {
      arrays.prefetch(begin + kAhead);
      arrays.update(rule, begin, kStretch);
    }
    arrays.update(rule, begin, static_cast<std::int32_t>(end - begin));
  }
};

template <typename Gradient>
struct NormLoop {
  const NormJob& job;
  std::int64_t grain;

  TWINMEM_KERNEL_INLINE void operator()(std::int64_t begin, std::int64_t end) const {
    const auto* gradient = static_cast<const typename Gradient::Value*>(job.gradient);
    std::array<double, kLanes> sums{};
    std::int64_t i = begin;
    for (; i + kLanes <= end; i += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const double value = Gradient::load(gradient[i + lane]);
        sums[lane] += value * value;
      }
    }
    for (; i < end; ++i) {
      const double value = Gradient::load(gradient[i]);
      sums[0] += value * value;
    }
    job.scratch[begin / grain] = std::accumulate(sums.begin(), sums.end(), 0.0);
  }
};

class CpuKernels final : public Kernels {
 public:
  void update(const UpdateJob& job) const override {
    if (job.verdict->skip != 0) return;
    with_formats(job, [&]<typename W, typename G, typename M>(W, G, M) {
      run_in_parallel(UpdateLoop<W, G, M>{job}, job.count, kGrain);
    });
  }

  void measure(const NormJob& job) const override {
    const std::int64_t grain = std::max(kGrain, job.count / NormJob::kScratchCount + 1);
    with_format(job.format,
                [&]<typename G>(G) { run_in_parallel(NormLoop<G>{job, grain}, job.count, grain); });
    *job.squared_norm =
        std::accumulate(job.scratch, job.scratch + divide_up(job.count, grain), 0.0);
  }

  void add_up(const Judgement& job) const override { add_up_norms(job); }
  void judge(const Judgement& job) const override { judge_step(job); }
};

}  // namespace

const Kernels& cpu_kernels() {
  static const auto* const kernels = [] {
    // A bad TWINMEM_SIMD is refused here, so that the kernels need not throw.
    chosen_simd();
    return new CpuKernels;
  }();
  return *kernels;
}

std::string simd_level() {
  return kSimdNames.at(chosen_simd());
}

void limit_simd(const std::string& level) {
  chosen_simd() = simd_within(level);
}

}  // namespace twinmem::detail
