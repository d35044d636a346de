#include <fstream>

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include <twinmem/stateful_tensor/detail/host/cgroups.h>

namespace twinmem::detail {

namespace fs = std::filesystem;

std::vector<fs::path> cgroup_folders(const std::string& controller, const fs::path& root) {
  std::vector<fs::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    // A number, the controllers, and the group. The second version names no controllers.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const bool unified = fields[1].empty();
    if (!unified && !absl::StrContains("," + fields[1] + ",", "," + controller + ",")) continue;
    const fs::path mount = root / "sys/fs/cgroup" / (unified ? "" : controller);
    for (fs::path group = fs::path(fields[2]).relative_path();; group = group.parent_path()) {
      folders.push_back(mount / group);
      if (group.empty()) break;
    }
  }
  return folders;
}

}  // namespace twinmem::detail
