#pragma once

#include <cstdint>

#include <twinmem/stateful_tensor/detail/backend.h>

namespace twinmem::detail {

/// Host memory from the system. If it is pinned, the device addresses it by the same pointer.
struct HostMapping {
  char* data = nullptr;
  std::int64_t bytes = 0;
  bool pinned = false;
  /// It is from `Backend::allocate_pinned`.
  bool from_backend = false;
};

std::int64_t host_page_bytes();
/// Gets memory in the way that the backend can pin, or else unpinned. Throws HostMemoryError.
HostMapping map_host(Backend& backend, std::int64_t bytes);
/// No copy may be using it any more.
void unmap_host(Backend& backend, const HostMapping& mapping);

}  // namespace twinmem::detail
