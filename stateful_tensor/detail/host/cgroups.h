#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace twinmem::detail {

/// The folders of the process's cgroups for a controller such as "cpu", and of all groups above
/// them, in either version of cgroups. `root` is where /proc and /sys are found.
std::vector<std::filesystem::path> cgroup_folders(const std::string& controller,
                                                  const std::filesystem::path& root);

}  // namespace twinmem::detail
