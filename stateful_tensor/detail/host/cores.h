#pragma once

#include <bitset>
#include <filesystem>
#include <optional>

namespace twinmem::detail {

/// A set of cores, by their numbers.
using Cores = std::bitset<1024>;

/// The affinity mask of a process, or with zero of this thread. It is empty if there is none.
Cores affinity_of(int process_id);
void set_own_affinity(const Cores& cores);
/// The cores that this process may use. Under OMP_PROC_BIND that is more than its main thread may.
Cores allowed_cores();

/// How many cores the container's CPU quota is worth. `root` is where /proc and /sys are found.
std::optional<int> core_quota(const std::filesystem::path& root = "/");
/// The cores that the process may keep busy, by its allowed cores and that quota.
int usable_core_count(const std::filesystem::path& root = "/");

/// How many ranks torchrun, srun or mpirun has started on this host, or 1.
int launched_rank_count();
/// A rank's part of the `launcher`'s cores. One that is bound to its `own` has no more than those,
/// and they are not divided again.
int part_of_cores(int own, int launcher, int ranks);

/// This process's part of the host's cores. Ranks that shard a model agree on it. Until they have,
/// it follows from the launcher.
int own_core_count();
void set_own_core_count(int cores);

}  // namespace twinmem::detail
