#include <array>
#include <atomic>
#include <cfenv>
#include <cstdlib>

#include <twinmem/runtime/detail/optim/kernels/cpu_loops.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/host/cores.h>
#include <twinmem/stateful_tensor/detail/host/numa.h>

namespace twinmem::detail {
namespace {

/// In the order of `Simd`.
constexpr std::array kSimdNames = {"portable", "avx2", "avx512"};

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

std::atomic<int>& simd_index() {
  static std::atomic<int> level = [] {
    const char* asked = std::getenv("TWINMEM_SIMD");
    return asked != nullptr && *asked != '\0' ? simd_within(asked) : best_simd();
  }();
  return level;
}

}  // namespace

Simd chosen_simd() {
  return static_cast<Simd>(simd_index().load());
}

std::string simd_level() {
  return kSimdNames.at(simd_index());
}

void limit_simd(const std::string& level) {
  simd_index() = simd_within(level);
}

int cpu_thread_count() {
  const int cores = own_core_count();
  return std::max(1, cores - (cores > 4 ? 2 : 1));
}

void for_each_task(std::int64_t count, absl::FunctionRef<void(std::int64_t)> work) {
  const int threads = count > 1 ? cpu_thread_count() : 1;
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
#endif
  {
    std::optional<OnNearCores> near;
    if (threads > 1) near.emplace(threads);
#ifdef _OPENMP
#pragma omp for schedule(dynamic)
#endif
    for (std::int64_t task = 0; task < count; ++task) {
      std::fenv_t callers;
      std::fegetenv(&callers);
      std::fesetenv(FE_DFL_ENV);  // NOLINT(performance-no-int-to-ptr)
      work(task);
      std::fesetenv(&callers);
    }
  }
}

}  // namespace twinmem::detail
