#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include <c10/core/Allocator.h>

#include <twinmem/stateful_tensor/detail/gauge.h>

namespace twinmem::detail {

/// The memory of one emulated device: CPU allocations that were made inside one of its scopes.
class EmulatedPool : public std::enable_shared_from_this<EmulatedPool> {
 public:
  /// The first pool wraps PyTorch's CPU allocator, for the life of the process.
  EmulatedPool(std::shared_ptr<Gauge> gauge, std::int64_t cap_bytes);

  /// While the token lives, this thread allocates from the pool. Any thread may drop it.
  std::shared_ptr<void> enter();
  /// Asks the gauge for room if it must. Throws OutOfMemoryError.
  c10::DataPtr allocate(std::int64_t bytes);
  [[nodiscard]] bool owns(const void* data) const;
  /// Whether dropping `data` frees the memory, which it does not if `data` only borrows it.
  [[nodiscard]] static bool frees(const c10::DataPtr& data);

  std::atomic<std::int64_t> cap_bytes;
  std::atomic<std::int64_t> allocated_bytes{0};

 private:
  std::shared_ptr<Gauge> gauge_;
};

bool is_emulated_memory(const void* data);
/// CPU memory that counts for no emulated device, whatever scope the thread is in.
c10::DataPtr allocate_plain_cpu(std::int64_t bytes);

}  // namespace twinmem::detail
