#pragma once

#include <filesystem>

namespace twinmem::detail {

/// The cores that the process may keep busy, by its affinity mask and its container's CPU quota.
/// `root` is where /proc and /sys are found.
int usable_core_count(const std::filesystem::path& root = "/");

/// This process's part of those cores, where several ranks run on the same ones. A sharded runtime
/// counts these ranks. Until one has, torchrun's LOCAL_WORLD_SIZE stands for their number.
int own_core_count();
void set_ranks_on_cores(int ranks);

}  // namespace twinmem::detail
