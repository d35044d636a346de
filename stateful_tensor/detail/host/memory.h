#pragma once

#include <cstdint>
#include <filesystem>
#include <map>

namespace twinmem::detail {

std::int64_t physical_host_bytes();
/// What is left of each limit on the process's RAM. The machine's is under zero, and that of an
/// enclosing cgroup under its inode, which is the same from inside any container.
std::map<std::uint64_t, std::int64_t> available_by_limit(const std::filesystem::path& root = "/");
/// What the process can still take: the least that the machine and each enclosing cgroup has left.
/// `root` is where /proc and /sys are found.
std::int64_t available_host_bytes(const std::filesystem::path& root = "/");
std::int64_t resident_host_bytes();

}  // namespace twinmem::detail
