// Machines that the tests do not run on, described by files and by what their ranks would say.
#include <unistd.h>

#include <fstream>

#include <twinmem/runtime/detail/sharding/host_allowance.h>
#include <twinmem/stateful_tensor/detail/host/numa.h>

#include "testing.h"

namespace {

using twinmem::detail::Cores;
using twinmem::detail::HostView;

Cores core_range(int first, int count) {
  Cores cores;
  for (int core = first; core < first + count; ++core) cores.set(core);
  return cores;
}

/// Eight ranks on two sockets of 56 cores, with 800 bytes of RAM.
template <typename Change>
twinmem::detail::HostAllowance allowance_of_rank_5(Change change) {
  std::vector<std::string> views;
  for (int rank = 0; rank < 8; ++rank) {
    HostView view{.machine = "a",
                  .gpu = std::to_string(rank),
                  .cores = core_range(0, 112),
                  .near = core_range(rank / 4 * 56, 56),
                  .room_bytes = {{0, 800}}};
    change(view, rank);
    views.push_back(view.to_text());
  }
  return twinmem::detail::divide_host(views, 5);
}

}  // namespace

TEST_CASE("ranks divide the cores once, however the launcher binds them") {
  CHECK(allowance_of_rank_5([](HostView&, int) {}).cores == 14);
  CHECK(allowance_of_rank_5([](HostView& view, int rank) {
          view.cores = view.near = core_range(rank * 14, 14);
        }).cores == 14);
  CHECK(allowance_of_rank_5([](HostView& view, int) { view.near = core_range(0, 56); }).cores == 7);
  CHECK(allowance_of_rank_5([](HostView& view, int) { view.quota_cores = 16; }).cores == 2);
  CHECK(allowance_of_rank_5([](HostView& view, int rank) {
          view.quota_cores = 10;
          view.cpu_group = rank;
        }).cores == 10);

  CHECK(twinmem::detail::part_of_cores(14, 112, 8) == 14);
  CHECK(twinmem::detail::part_of_cores(112, 112, 8) == 14);
  CHECK(twinmem::detail::part_of_cores(4, 112, 1) == 4);
}

TEST_CASE("a limit on RAM is divided among the ranks that are under it") {
  const auto limit = [](auto change) { return allowance_of_rank_5(change).host_limit_bytes; };
  CHECK(limit([](HostView&, int) {}) == 100);
  CHECK(limit([](HostView& view, int) { view.room_bytes[7] = 80; }) == 10);
  CHECK(limit([](HostView& view, int rank) { view.room_bytes[1 + rank] = 80; }) == 80);
  CHECK(limit([](HostView& view, int rank) { view.room_bytes[1 + rank] = 500; }) == 100);
  CHECK(!limit([](HostView& view, int rank) { view.machine = std::to_string(rank); }));
}

TEST_CASE("ranks on one GPU are named") {
  const auto allowance =
      allowance_of_rank_5([](HostView& view, int rank) { view.gpu = std::to_string(rank % 4); });
  CHECK(allowance.ranks_on_gpu == std::vector{1, 5});
}

TEST_CASE("a GPU's NUMA node and its cores are read from the system") {
  const auto root =
      std::filesystem::temp_directory_path() / ("twinmem-numa-" + std::to_string(getpid()));
  const auto put = [&](const char* path, const char* content) {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << content;
  };
  put("sys/bus/pci/devices/0000:9b:00.0/numa_node", "1\n");
  put("sys/bus/pci/devices/0000:1b:00.0/numa_node", "-1\n");
  put("sys/devices/system/node/node1/cpulist", "4-7,12\n");
  CHECK(twinmem::detail::node_of_device("0000:9b:00.0", root) == 1);
  CHECK(!twinmem::detail::node_of_device("0000:1b:00.0", root));
  CHECK(twinmem::detail::cores_of_node(1, root) == (core_range(4, 4) | core_range(12, 1)));
  std::filesystem::remove_all(root);
}

TEST_CASE("a thread keeps to the near cores only for a while") {
  using namespace twinmem::detail;
  const Cores all = affinity_of(0);
  int first = 0;
  while (!all[first]) ++first;
  set_near_cores(core_range(first, 1));
  {
    const OnNearCores near(1);
    CHECK(affinity_of(0) == core_range(first, 1));
  }
  const OnNearCores too_few(2);
  CHECK(affinity_of(0) == all);
  set_near_cores({});
}
