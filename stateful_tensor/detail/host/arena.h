#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include <twinmem/stateful_tensor/detail/device_state.h>

namespace twinmem::detail {

/// Pinned host memory, with the last copies that read and wrote it and the last CPU work on it.
struct HostBuffer {
  char* data = nullptr;
  std::int64_t bytes = 0;
  Fence reader;
  Fence writer;
  Fence worker;
};

/// Pinned memory in exact sizes. A large buffer is a mapping of its own, and small ones share
/// slabs. A freed buffer is kept for the next of its size, since a training loop asks for the same
/// sizes again and pinning is slow. Calls need the Lock.
class HostArena : public std::enable_shared_from_this<HostArena> {
 public:
  static constexpr std::int64_t kAlignment = 512;

  /// Gives a buffer back to its arena, from any thread.
  struct Return {
    std::shared_ptr<HostArena> arena;
    void operator()(HostBuffer* buffer) const;
  };
  using Lease = std::unique_ptr<HostBuffer, Return>;

  HostArena(std::shared_ptr<DeviceState> device, std::int64_t limit_bytes)
      : device_(std::move(device)), limit_bytes_(limit_bytes) {}
  ~HostArena();
  HostArena(const HostArena&) = delete;
  HostArena& operator=(const HostArena&) = delete;

  /// Throws HostMemoryError.
  Lease allocate(std::int64_t bytes);
  /// Returns the free large buffers to the system. It waits for the device if there are any.
  void trim();
  /// How much more the machine can spare, whatever the limit.
  [[nodiscard]] static std::int64_t unmapped_room_bytes();
  [[nodiscard]] std::int64_t limit_bytes() const { return limit_bytes_; }
  [[nodiscard]] std::int64_t mapped_bytes() const { return mapped_bytes_; }

 private:
  struct Mapping {
    std::int64_t bytes = 0;
    bool pinned = false;
  };

  char* map(std::int64_t bytes);
  void unmap(char* data);
  void check_room(std::int64_t bytes);

  std::shared_ptr<DeviceState> device_;
  std::int64_t limit_bytes_;
  absl::flat_hash_map<char*, Mapping> mappings_;
  absl::flat_hash_map<std::int64_t, std::vector<std::unique_ptr<HostBuffer>>> free_by_size_;
  char* slab_next_ = nullptr;
  std::int64_t slab_left_bytes_ = 0;
  std::int64_t mapped_bytes_ = 0;
  std::int64_t free_bytes_ = 0;
  std::int64_t peak_used_bytes_ = 0;
  bool warned_unpinned_ = false;
};

}  // namespace twinmem::detail
