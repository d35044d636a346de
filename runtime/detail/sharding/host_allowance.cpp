#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>

#include <twinmem/runtime/detail/sharding/host_allowance.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/host/arena.h>

namespace twinmem::detail {
namespace {

/// Containers on one machine have names of their own, and share its boot id.
std::string host_identity() {
  std::string boot_id;
  if (std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id) return boot_id;
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return text("host-", name.data());
}

}  // namespace

HostAllowance divide_host(RankGroup& group, std::int64_t freed_bytes) {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0) CPU_SET(0, &cores);
  int first_core = 0;
  while (!CPU_ISSET(first_core, &cores)) ++first_core;
  const std::string identity = host_identity();
  const std::string own =
      text(identity, " ", first_core, " ", freed_bytes, " ", HostArena::unmapped_room_bytes());

  HostAllowance allowance{.ranks_on_host = 0, .ranks_on_cores = 0};
  std::int64_t all_freed_bytes = 0;
  std::int64_t room_bytes = INT64_MAX;
  for (const std::string& message : group.exchange(own, "sharing out the host")) {
    std::string other_identity;
    int other_core = 0;
    std::int64_t other_freed_bytes = 0;
    std::int64_t other_room_bytes = 0;
    std::istringstream(message) >> other_identity >> other_core >> other_freed_bytes >>
        other_room_bytes;
    if (other_identity != identity) continue;
    ++allowance.ranks_on_host;
    // A launcher that pins each rank to cores of its own has divided them already.
    if (other_core < CPU_SETSIZE && CPU_ISSET(other_core, &cores)) ++allowance.ranks_on_cores;
    all_freed_bytes += other_freed_bytes;
    room_bytes = std::min(room_bytes, other_room_bytes);
  }
  allowance.host_limit_bytes =
      (room_bytes + all_freed_bytes) / std::max(allowance.ranks_on_host, 1);
  return allowance;
}

}  // namespace twinmem::detail
