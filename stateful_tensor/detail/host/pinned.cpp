#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include <ATen/Parallel.h>

#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/rounding.h>
#include <twinmem/stateful_tensor/detail/host/numa.h>
#include <twinmem/stateful_tensor/detail/host/pinned.h>
#include <twinmem/stateful_tensor/size.h>

namespace twinmem::detail {
namespace {

constexpr std::int64_t kHugePageBytes = std::int64_t{2} << 20;

/// Maps `bytes` at a huge page's boundary, or returns null.
char* map_aligned(std::int64_t bytes) {
  const std::int64_t padding = bytes >= kHugePageBytes ? kHugePageBytes : 0;
  void* mapped =
      mmap(nullptr, bytes + padding, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  auto* data = static_cast<char*>(mapped);
  if (padding == 0) return data;
  const auto address = reinterpret_cast<std::intptr_t>(data);
  const std::int64_t before = round_up(address, kHugePageBytes) - address;
  if (before > 0) munmap(data, before);
  munmap(data + before + bytes, padding - before);
  madvise(data + before, bytes, MADV_HUGEPAGE);
  return data + before;
}

/// Faulting pages in on all threads is several times faster than leaving it to the pinning.
void touch(char* data, std::int64_t bytes) {
  const std::int64_t page = host_page_bytes();
  at::parallel_for(0, bytes / page, kHugePageBytes / page,
                   [&](std::int64_t begin, std::int64_t end) {
                     for (std::int64_t i = begin; i < end; ++i)
                       static_cast<volatile char*>(data)[i * page] = 0;
                   });
}

}  // namespace

std::int64_t host_page_bytes() {
  static const std::int64_t bytes = sysconf(_SC_PAGESIZE);
  return bytes;
}

HostMapping map_host(Backend& backend, std::int64_t bytes) {
  if (void* own = backend.allocate_pinned(bytes)) {
    return {.data = static_cast<char*>(own), .bytes = bytes, .pinned = true, .from_backend = true};
  }
  bytes = round_up(bytes, host_page_bytes());
  char* data = map_aligned(bytes);
  if (data == nullptr) {
    const std::string cause = std::generic_category().message(errno);
    fail<HostMemoryError>("cannot map ", format_bytes(bytes), " of host memory: ", cause);
  }
  prefer_node(data, bytes, node_of_device(backend.bus_id()));
  touch(data, bytes);
  return {.data = data, .bytes = bytes, .pinned = backend.pin(data, bytes)};
}

void unmap_host(Backend& backend, const HostMapping& mapping) {
  if (mapping.from_backend) return backend.free_pinned(mapping.data);
  if (mapping.pinned) backend.unpin(mapping.data, mapping.bytes);
  munmap(mapping.data, mapping.bytes);
}

}  // namespace twinmem::detail
