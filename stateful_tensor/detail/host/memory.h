#pragma once

#include <cstdint>
#include <filesystem>

namespace twinmem::detail {

std::int64_t physical_host_bytes();
/// What the process can still take: the least that the machine and each enclosing cgroup has left.
/// `root` is where /proc and /sys are found.
std::int64_t available_host_bytes(const std::filesystem::path& root = "/");
std::int64_t resident_host_bytes();

}  // namespace twinmem::detail
