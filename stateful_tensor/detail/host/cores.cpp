#include <dlfcn.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <thread>
#include <vector>

#include <twinmem/stateful_tensor/detail/host/cgroups.h>
#include <twinmem/stateful_tensor/detail/host/cores.h>

namespace twinmem::detail {
namespace {

namespace fs = std::filesystem;

/// The cores that OpenMP binds threads to. The library is PyTorch's, however twinmem was built.
Cores openmp_places() {
  const auto count = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_num_places"));
  const auto size = reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_get_place_num_procs"));
  const auto list =
      reinterpret_cast<void (*)(int, int*)>(dlsym(RTLD_DEFAULT, "omp_get_place_proc_ids"));
  Cores cores;
  if (count == nullptr || size == nullptr || list == nullptr) return cores;
  for (int place = 0; place < count(); ++place) {
    std::vector<int> ids(size(place));
    list(place, ids.data());
    for (const std::size_t id : ids) {
      if (id < cores.size()) cores.set(id);
    }
  }
  return cores;
}

int count_within_quota(const Cores& cores, const fs::path& root) {
  const auto count =
      static_cast<int>(cores.any() ? cores.count() : std::thread::hardware_concurrency());
  return std::max(std::min(count, core_quota(root).value_or(count)), 1);
}

std::atomic<int>& own_cores() {
  static std::atomic<int> count = part_of_cores(
      usable_core_count(), count_within_quota(affinity_of(getppid()), "/"), launched_rank_count());
  return count;
}

}  // namespace

Cores affinity_of(int process_id) {
  cpu_set_t mask;
  Cores cores;
  if (sched_getaffinity(process_id, sizeof mask, &mask) != 0) return cores;
  for (std::size_t core = 0; core < cores.size(); ++core) cores[core] = CPU_ISSET(core, &mask);
  return cores;
}

void set_own_affinity(const Cores& cores) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (std::size_t core = 0; core < cores.size(); ++core) {
    if (cores[core]) CPU_SET(core, &mask);
  }
  sched_setaffinity(0, sizeof mask, &mask);
}

Cores allowed_cores() {
  return affinity_of(0) | openmp_places();
}

std::optional<int> core_quota(const fs::path& root) {
  std::optional<int> least;
  for (const fs::path& folder : cgroup_folders("cpu", root)) {
    std::int64_t quota = 0;
    std::int64_t period = 0;
    // Without a quota, the first version of cgroups says -1 and the second "max".
    if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
      std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
      std::ifstream(folder / "cpu.cfs_period_us") >> period;
    }
    if (quota <= 0 || period <= 0) continue;
    least =
        static_cast<int>(std::clamp<std::int64_t>(quota / period, 1, least.value_or(INT32_MAX)));
  }
  return least;
}

int usable_core_count(const fs::path& root) {
  return count_within_quota(allowed_cores(), root);
}

int launched_rank_count() {
  for (const char* name : {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
                           "SLURM_STEP_TASKS_PER_NODE"}) {
    const char* setting = std::getenv(name);
    int ranks = 0;
    // Slurm writes "8(x2)" for eight tasks on each of two nodes.
    if (setting != nullptr) std::from_chars(setting, setting + std::strlen(setting), ranks);
    if (ranks > 0) return ranks;
  }
  return 1;
}

int part_of_cores(int own, int launcher, int ranks) {
  return std::clamp(std::max(own, launcher) / ranks, 1, own);
}

int own_core_count() {
  return own_cores();
}

void set_own_core_count(int cores) {
  own_cores() = cores;
}

}  // namespace twinmem::detail
