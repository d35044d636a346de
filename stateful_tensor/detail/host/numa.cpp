#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>
#include <mutex>
#include <utility>

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <twinmem/stateful_tensor/detail/host/numa.h>

namespace twinmem::detail {
namespace {

struct DeviceCores {
  std::mutex mutex;
  Cores cores;
};

DeviceCores& device_cores() {
  static auto* const known = new DeviceCores;
  return *known;
}

Cores allowed_device_cores() {
  const std::scoped_lock lock(device_cores().mutex);
  return device_cores().cores;
}

}  // namespace

std::optional<int> node_of_device(const std::string& bus_id, const std::filesystem::path& root) {
  int node = -1;
  const bool read =
      !bus_id.empty() && std::ifstream(root / "sys/bus/pci/devices" / bus_id / "numa_node") >> node;
  return read && node >= 0 ? std::optional(node) : std::nullopt;
}

Cores cores_of_node(std::optional<int> node, const std::filesystem::path& root) {
  Cores cores;
  if (!node) return cores;
  // Such as "0-55,112-167".
  std::string list;
  std::ifstream(root / "sys/devices/system/node" / ("node" + std::to_string(*node)) / "cpulist") >>
      list;
  const std::vector<std::string> ranges = absl::StrSplit(list, ',');
  for (const std::string& range : ranges) {
    const std::vector<std::string> ends = absl::StrSplit(range, '-');
    std::size_t first = 0;
    std::size_t last = 0;
    if (!absl::SimpleAtoi(ends.front(), &first) || !absl::SimpleAtoi(ends.back(), &last)) continue;
    for (std::size_t core = first; core <= last && core < cores.size(); ++core) cores.set(core);
  }
  return cores;
}

void prefer_node(void* data, std::int64_t bytes, std::optional<int> node) {
  constexpr int kMaskBits = 64;
  int policy = MPOL_DEFAULT;
  if (!node || *node >= kMaskBits) return;
  // A container may forbid both calls. The memory is then where the threads that touch it run.
  syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, nullptr, 0UL);
  if (policy != MPOL_DEFAULT) return;
  const std::uint64_t mask = std::uint64_t{1} << *node;
  syscall(SYS_mbind, data, bytes, MPOL_PREFERRED, &mask, kMaskBits + 1UL, 0U);
}

void set_near_cores(const Cores& cores) {
  const Cores allowed = cores & allowed_cores();
  const std::scoped_lock lock(device_cores().mutex);
  device_cores().cores = allowed;
}

Cores near_cores() {
  const Cores near = allowed_device_cores();
  return near.any() ? near : allowed_cores();
}

OnNearCores::OnNearCores(int threads) {
  const Cores near = allowed_device_cores();
  if (std::cmp_less(near.count(), threads)) return;
  // A thread that OpenMP has bound to a core keeps it.
  const Cores own = affinity_of(0);
  if (own == near || (own & near) != near) return;
  former_ = own;
  set_own_affinity(near);
}

OnNearCores::~OnNearCores() {
  if (former_) set_own_affinity(*former_);
}

}  // namespace twinmem::detail
