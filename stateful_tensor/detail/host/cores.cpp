#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <thread>

#include <absl/strings/numbers.h>

#include <twinmem/stateful_tensor/detail/host/cgroups.h>
#include <twinmem/stateful_tensor/detail/host/cores.h>

namespace twinmem::detail {
namespace {

namespace fs = std::filesystem;

std::atomic<int>& ranks_on_cores() {
  static std::atomic<int> count = [] {
    const char* setting = std::getenv("LOCAL_WORLD_SIZE");
    int ranks = 1;
    return setting != nullptr && absl::SimpleAtoi(setting, &ranks) ? ranks : 1;
  }();
  return count;
}

}  // namespace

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

int own_core_count() {
  static const int usable = usable_core_count();
  return std::max(usable / std::max(ranks_on_cores().load(), 1), 1);
}

void set_ranks_on_cores(int ranks) {
  ranks_on_cores() = ranks;
}

}  // namespace twinmem::detail
