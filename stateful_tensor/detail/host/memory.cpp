#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>

#include <twinmem/stateful_tensor/detail/host/cgroups.h>
#include <twinmem/stateful_tensor/detail/host/memory.h>

namespace twinmem::detail {
namespace {

namespace fs = std::filesystem;

/// The number after `key` in a file of "key number" lines, or with no key the file's first word.
std::optional<std::int64_t> read_number(const fs::path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string word;
    std::int64_t number = 0;
    if ((key.empty() || (words >> word && word == key)) && words >> number) return number;
  }
  return std::nullopt;
}

/// What the two versions of cgroups call a group's figures.
struct CgroupFiles {
  const char* limit;
  const char* usage;
  /// Prefix of the page cache's entries in memory.stat. The kernel gives that cache up on demand.
  const char* prefix;
};
constexpr std::array<CgroupFiles, 2> kCgroupVersions = {
    {{"memory.limit_in_bytes", "memory.usage_in_bytes", "total_"},
     {"memory.max", "memory.current", ""}}};

std::optional<std::int64_t> left_in_cgroup(const fs::path& folder) {
  for (const CgroupFiles& files : kCgroupVersions) {
    const auto limit = read_number(folder / files.limit);
    if (!limit) continue;
    std::int64_t used = read_number(folder / files.usage).value_or(0);
    for (const char* cache : {"inactive_file", "active_file"}) {
      used -= read_number(folder / "memory.stat", files.prefix + std::string(cache)).value_or(0);
    }
    return *limit - std::max<std::int64_t>(used, 0);
  }
  return std::nullopt;
}

}  // namespace

std::int64_t physical_host_bytes() {
  return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
}

std::map<std::uint64_t, std::int64_t> available_by_limit(const fs::path& root) {
  const auto kib = read_number(root / "proc/meminfo", "MemAvailable:");
  std::map<std::uint64_t, std::int64_t> limits{{0, kib ? *kib * 1024 : physical_host_bytes()}};
  for (const fs::path& folder : cgroup_folders("memory", root)) {
    struct stat status{};
    const auto left = left_in_cgroup(folder);
    if (left && stat(folder.c_str(), &status) == 0) limits[status.st_ino] = *left;
  }
  return limits;
}

std::int64_t available_host_bytes(const fs::path& root) {
  std::int64_t least = INT64_MAX;
  for (const auto& [limit, left] : available_by_limit(root)) least = std::min(least, left);
  return std::max<std::int64_t>(least, 0);
}

std::int64_t resident_host_bytes() {
  std::ifstream file("/proc/self/statm");
  std::int64_t total_pages = 0;
  std::int64_t resident_pages = 0;
  file >> total_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGESIZE);
}

}  // namespace twinmem::detail
