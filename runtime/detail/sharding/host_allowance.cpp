#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>

#include <nlohmann/json.hpp>

#include <twinmem/runtime/detail/sharding/host_allowance.h>
#include <twinmem/runtime/detail/sharding/rank_group.h>
#include <twinmem/runtime/detail/torch/threads.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/device_state.h>
#include <twinmem/stateful_tensor/detail/host/arena.h>
#include <twinmem/stateful_tensor/detail/host/cgroups.h>
#include <twinmem/stateful_tensor/detail/host/memory.h>
#include <twinmem/stateful_tensor/detail/host/numa.h>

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

std::uint64_t own_cpu_group() {
  for (const std::filesystem::path& folder : cgroup_folders("cpu", "/")) {
    struct stat status{};
    if (stat(folder.c_str(), &status) == 0) return status.st_ino;
  }
  return 0;
}

std::int64_t part_of_ram(const HostView& own, const std::vector<HostView>& neighbours) {
  std::int64_t least = INT64_MAX;
  for (const auto& [limit, own_room] : own.room_bytes) {
    std::int64_t room = own_room;
    std::int64_t freed = 0;
    std::int64_t ranks = 0;
    for (const HostView& other : neighbours) {
      const auto found = other.room_bytes.find(limit);
      if (found == other.room_bytes.end()) continue;
      room = std::min(room, found->second);
      freed += other.freed_bytes;
      ++ranks;
    }
    least = std::min(
        least, room / std::max<std::int64_t>(ranks, 1) + freed / std::max<std::int64_t>(ranks, 1));
  }
  // A limit of 1 would be read as a fraction.
  return std::max<std::int64_t>(least, 2);
}

int cores_beside(const HostView& own, const std::vector<HostView>& neighbours) {
  const auto part = [&](std::size_t cores, const auto& shares) {
    const auto ranks = std::max<std::int64_t>(std::ranges::count_if(neighbours, shares), 1);
    return static_cast<int>(static_cast<std::int64_t>(cores) / ranks);
  };
  // A launcher that binds each rank to cores of its own has divided them already.
  int cores = part(own.cores.count(),
                   [&](const HostView& other) { return (own.cores & other.cores).any(); });
  if (neighbours.size() > 1) {
    cores = std::min(cores, part(own.near.count(), [&](const HostView& other) {
                       return (own.near & other.near).any();
                     }));
  }
  if (own.quota_cores > 0) {
    cores = std::min(cores, part(own.quota_cores, [&](const HostView& other) {
                       return other.cpu_group == own.cpu_group;
                     }));
  }
  return std::max(cores, 1);
}

}  // namespace

HostView HostView::of_this_rank(const Device& device, std::int64_t freed_bytes) {
  HostView view{.machine = host_identity(),
                .gpu = device.state()->backend().bus_id(),
                .cores = allowed_cores(),
                .near = near_cores(),
                .quota_cores = core_quota().value_or(0),
                .cpu_group = own_cpu_group(),
                .room_bytes = available_by_limit(),
                .freed_bytes = freed_bytes};
  const std::int64_t reserve_bytes = available_host_bytes() - HostArena::unmapped_room_bytes();
  for (auto& [limit, room] : view.room_bytes)
    room = std::max<std::int64_t>(room - reserve_bytes, 0);
  return view;
}

std::string HostView::to_text() const {
  return nlohmann::json::array({machine, gpu, cores.to_string(), near.to_string(), quota_cores,
                                cpu_group, room_bytes, freed_bytes})
      .dump();
}

HostView HostView::from_text(const std::string& text) {
  const auto fields = nlohmann::json::parse(text);
  return {fields.at(0).get<std::string>(),
          fields.at(1).get<std::string>(),
          Cores(fields.at(2).get<std::string>()),
          Cores(fields.at(3).get<std::string>()),
          fields.at(4).get<int>(),
          fields.at(5).get<std::uint64_t>(),
          fields.at(6).get<std::map<std::uint64_t, std::int64_t>>(),
          fields.at(7).get<std::int64_t>()};
}

std::shared_ptr<void> HostAllowance::take_cores() const {
  // The group may be only some of the ranks that the launcher has started here.
  const bool all_known = ranks_on_host >= launched_rank_count();
  set_own_core_count(all_known ? cores : std::min(cores, own_core_count()));
  return ranks_on_host > 1 ? limit_torch_threads(own_core_count()) : nullptr;
}

HostAllowance divide_host(const std::vector<std::string>& views, int rank) {
  const HostView own = HostView::from_text(views.at(rank));
  HostAllowance allowance;
  std::vector<HostView> neighbours;
  for (std::size_t other = 0; other < views.size(); ++other) {
    HostView view = HostView::from_text(views[other]);
    if (view.machine != own.machine) continue;
    if (!own.gpu.empty() && view.gpu == own.gpu) {
      allowance.ranks_on_gpu.push_back(static_cast<int>(other));
    }
    neighbours.push_back(std::move(view));
  }
  allowance.ranks_on_host = static_cast<int>(neighbours.size());
  allowance.cores = cores_beside(own, neighbours);
  if (neighbours.size() > 1) allowance.host_limit_bytes = part_of_ram(own, neighbours);
  if (allowance.ranks_on_gpu.size() > 1 && allowance.ranks_on_gpu.front() == rank) {
    log(LogLevel::Warning, name_ranks(allowance.ranks_on_gpu), " are on one GPU, ", own.gpu,
        ". Give each its own with torch.cuda.set_device, or else a memory_limit");
  }
  return allowance;
}

}  // namespace twinmem::detail
