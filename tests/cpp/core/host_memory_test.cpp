#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <random>

#include <absl/cleanup/cleanup.h>

#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/host/arena.h>
#include <twinmem/stateful_tensor/detail/host/arena_forecast.h>
#include <twinmem/stateful_tensor/detail/host/memory.h>

#include "payloads.h"

namespace fs = std::filesystem;
using namespace twinmem;
using testing::kMiB;

TEST_CASE("available host memory is the least that the machine and its cgroups have left") {
  const fs::path root = fs::temp_directory_path() / ("twinmem-root-" + std::to_string(getpid()));
  const auto put = [&](const char* path, const char* content) {
    fs::create_directories((root / path).parent_path());
    std::ofstream(root / path) << content;
  };
  put("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n");
  CHECK(twinmem::detail::available_host_bytes(root) == 8000 * 1024);

  put("proc/self/cgroup", "0::/job/task\n");
  put("sys/fs/cgroup/job/task/memory.max", "max\n");
  put("sys/fs/cgroup/job/memory.max", "5000\n");
  put("sys/fs/cgroup/job/memory.current", "3000\n");
  put("sys/fs/cgroup/job/memory.stat", "anon 2300\ninactive_file 500\nactive_file 200\n");
  CHECK(twinmem::detail::available_host_bytes(root) == 2700);

  put("proc/self/cgroup", "4:memory:/docker/abc\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n");
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n");
  CHECK(twinmem::detail::available_host_bytes(root) == 3000);
  fs::remove_all(root);
}

TEST_CASE("the arena gives exact sizes, reuses them and keeps its limit") {
  const testing::TestDevice device;
  const twinmem::detail::Lock lock;
  const auto arena = std::make_shared<twinmem::detail::HostArena>(device.state(), 12 * kMiB);
  auto first = arena->allocate(8 * kMiB + 1);
  CHECK(arena->mapped_bytes() == 8 * kMiB + sysconf(_SC_PAGESIZE));
  CHECK_FAILS(arena->allocate(5 * kMiB), HostMemoryError, "host_limit is 12.00 MiB");

  const char* address = first->data;
  first.reset();
  CHECK(arena->allocate(8 * kMiB + 1)->data == address);
  const auto other = arena->allocate(5 * kMiB);
  CHECK(arena->mapped_bytes() == 5 * kMiB);

  const auto a = arena->allocate(10);
  const auto b = arena->allocate(10);
  CHECK(b->data - a->data == twinmem::detail::HostArena::kAlignment);
}

TEST_CASE("more host memory than the machine has is refused with the figures") {
  const testing::TestDevice device;
  const twinmem::detail::Lock lock;
  const auto arena = std::make_shared<twinmem::detail::HostArena>(device.state(), INT64_MAX);
  CHECK_FAILS(arena->allocate(std::int64_t{1} << 50), HostMemoryError, "of RAM is available");
  CHECK(arena->mapped_bytes() == 0);
}

TEST_CASE("buffers of random and drifting sizes never overlap, and never exhaust the arena") {
  std::mt19937 random(GENERATE(range(0, 5)));
  const Device device("emulated");
  const detail::Lock lock;
  constexpr std::int64_t kLimit = 32 * kMiB;
  const auto arena = std::make_shared<detail::HostArena>(device.state(), kLimit);
  std::array<detail::HostArena::Lease, 12> leases;
  for (int turn = 0; turn < 3000; ++turn) {
    const std::int64_t most = std::int64_t{1024} << (turn / 100 % 11);
    const auto bytes = static_cast<std::int64_t>(1 + random() % most);
    detail::HostArena::Lease& lease = leases.at(random() % leases.size());
    lease.reset();
    detail::HostArena::Lease made = arena->allocate(bytes);
    const auto overlaps = [&](const auto& other) {
      return other && other->data < made->data + made->bytes &&
             made->data < other->data + other->bytes;
    };
    REQUIRE((made->bytes >= bytes && std::ranges::none_of(leases, overlaps)));
    REQUIRE(arena->mapped_bytes() <= kLimit);
    lease = std::move(made);
  }
  leases = {};
  arena->trim();
  CHECK(arena->mapped_bytes() == 0);
}

TEST_CASE("the forecast of an arena is what the arena maps") {
  using twinmem::detail::HostArena;
  const testing::TestDevice device;
  const twinmem::detail::Lock lock;
  const auto arena = std::make_shared<HostArena>(device.state(), 1024 * kMiB);
  twinmem::detail::ArenaForecast forecast;
  std::array<HostArena::Lease, 8> leases;
  std::mt19937 random(1);
  std::int64_t peak_bytes = 0;
  for (int turn = 0; turn < 300; ++turn) {
    const std::size_t index = random() % leases.size();
    const auto holder = static_cast<std::int64_t>(index);
    leases.at(index).reset();
    forecast.give_back(holder);
    const bool loose = random() % 2 == 0;
    const auto bytes = static_cast<std::int64_t>(300'000 + random() % 12 * 50'000);
    leases.at(index) =
        arena->allocate(bytes, loose ? HostArena::Fit::Loose : HostArena::Fit::Exact);
    forecast.take(holder, bytes, loose);
    peak_bytes = std::max(peak_bytes, arena->mapped_bytes());
    REQUIRE(forecast.peak_mapped_bytes() == peak_bytes);
  }
}

TEST_CASE("replicas give way before the machine's memory runs short") {
  const bool crowded = GENERATE(false, true);
  const testing::TestDevice device;
  StatefulTensorManager manager(device, "lru", {.model_data_limit = 4 * kMiB});
  const auto tensors = testing::registered_zeros(manager, 6, kMiB);
  if (crowded) detail::HostArena::crowded_from_bytes = 3 * kMiB;
  const absl::Cleanup undo = [] { detail::HostArena::crowded_from_bytes.reset(); };
  for (int i = 0; i < 18; ++i) testing::use(manager, *tensors[i % 6], i == 1);
  CHECK(manager.totals().peak_host_bytes == (crowded ? 3 : 6) * kMiB);
  for (int i = 0; i < 6; ++i) CHECK(testing::all_equal(tensors[i]->payload(), i == 1 ? 1 : 0));
}
