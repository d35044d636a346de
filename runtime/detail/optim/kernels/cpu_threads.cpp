#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <thread>

#include <absl/strings/numbers.h>

#include <twinmem/runtime/detail/optim/kernels/cpu_threads.h>
#include <twinmem/stateful_tensor/detail/host/cgroups.h>

namespace twinmem::detail {

namespace fs = std::filesystem;

int usable_core_count(const fs::path& root) {
  cpu_set_t allowed;
  int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                  ? CPU_COUNT(&allowed)
                  : std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
  for (const fs::path& folder : cgroup_folders("cpu", root)) {
    std::int64_t quota = 0;
    std::int64_t period = 0;
    // Without a quota, the first version of cgroups says -1 and the second "max".
    if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
      std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
      std::ifstream(folder / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0)
      cores = static_cast<int>(std::clamp<std::int64_t>(quota / period, 1, cores));
  }
  return cores;
}

int cpu_thread_count() {
  static const int count = [] {
    const char* local_ranks = std::getenv("LOCAL_WORLD_SIZE");
    int ranks = 1;
    if (local_ranks == nullptr || !absl::SimpleAtoi(local_ranks, &ranks) || ranks < 1) ranks = 1;
    const int cores = usable_core_count() / ranks;
    return std::max(1, cores - (cores > 4 ? 2 : 1));
  }();
  return count;
}

void for_each_part(std::int64_t count, const std::function<void(std::int64_t)>& work) {
  [[maybe_unused]] const int threads = count > 1 ? cpu_thread_count() : 1;
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) schedule(dynamic)
#endif
  for (std::int64_t part = 0; part < count; ++part) work(part);
}

}  // namespace twinmem::detail
