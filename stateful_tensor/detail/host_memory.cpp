#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>

#include <twinmem/stateful_tensor/detail/host_memory.h>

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

struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  /// Prefix of the page cache's entries in memory.stat. The kernel gives that cache up on demand.
  const char* prefix;
};

std::int64_t left_in_cgroups(const fs::path& root, const CgroupFiles& files, fs::path group,
                             std::int64_t least) {
  for (group = group.relative_path();; group = group.parent_path()) {
    const fs::path folder = root / files.mount / group;
    if (const auto limit = read_number(folder / files.limit)) {
      std::int64_t used = read_number(folder / files.usage).value_or(0);
      for (const char* cache : {"inactive_file", "active_file"}) {
        used -= read_number(folder / "memory.stat", files.prefix + std::string(cache)).value_or(0);
      }
      least = std::min(least, *limit - std::max<std::int64_t>(used, 0));
    }
    if (group.empty()) return least;
  }
}

}  // namespace

std::int64_t physical_host_bytes() {
  return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
}

std::int64_t available_host_bytes(const fs::path& root) {
  const auto kib = read_number(root / "proc/meminfo", "MemAvailable:");
  std::int64_t least = kib ? *kib * 1024 : physical_host_bytes();
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (line.starts_with("0::")) {
      least = left_in_cgroups(root, {"sys/fs/cgroup", "memory.max", "memory.current", ""},
                              line.substr(3), least);
    } else if (const auto at = line.find(":memory:"); at != std::string::npos) {
      least = left_in_cgroups(
          root,
          {"sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"},
          line.substr(at + 8), least);
    }
  }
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
