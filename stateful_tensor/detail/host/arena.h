#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/container/flat_hash_map.h>

#include <twinmem/stateful_tensor/detail/device_state.h>
#include <twinmem/stateful_tensor/detail/host/pinned.h>
#include <twinmem/stateful_tensor/detail/host/ranges.h>
#include <twinmem/stateful_tensor/tensor_state.h>

namespace twinmem::detail {

/// Pinned host memory, with the last copies that read and wrote it and the last CPU work on it.
struct HostBuffer {
  char* data = nullptr;
  std::int64_t bytes = 0;
  Fence reader;
  Fence writer;
  Fence worker;
  /// The start of the mapping that it lies in.
  char* mapping = nullptr;
  /// It was made for `HostArena::Fit::Loose`.
  bool loose = false;
  /// In a pool, the block that was given it.
  TensorId owner = -1;
};

/// What a stretch of an arena's pool remembers: while it is free, the last work on any part of it.
struct PoolTag {
  Fence reader;
  Fence writer;
  Fence worker;
  const HostBuffer* buffer = nullptr;

  void merge(const PoolTag& other);
};

/// Pinned memory. A large buffer is a mapping of its own, in whole pages. Small ones come in size
/// classes and share slabs. A freed buffer is kept for the next of its size, since a training loop
/// asks for the same sizes again and pinning is slow. Calls need the Lock.
class HostArena : public std::enable_shared_from_this<HostArena> {
 public:
  static constexpr std::int64_t kAlignment = 512;

  enum class Fit : std::uint8_t {
    Exact,
    /// For sizes that vary with the batch. Such requests share their buffers, and each takes the
    /// smallest free one that is large enough.
    Loose
  };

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
  Lease allocate(std::int64_t bytes, Fit fit = Fit::Exact);
  /// From now on, buffers of all sizes are cut from a few large mappings. It suits an arena that is
  /// always full, where one size must make way for another without pinning anew. Call it first.
  void use_pool() { pooled_ = true; }
  /// Only for a pool. It returns null rather than wait for the device or crowd the machine.
  Lease try_allocate(std::int64_t bytes);
  [[nodiscard]] const Ranges<PoolTag>& pool() const { return pool_; }
  /// The room that a buffer takes in the pool.
  [[nodiscard]] static std::int64_t pooled_bytes(std::int64_t bytes);
  /// How much more the machine can spare and still keep a margin, whatever the limit.
  [[nodiscard]] std::int64_t spare_bytes() const;
  /// Returns the mappings that nobody uses to the system. It waits for the device if there are any.
  void trim();
  /// While the token lives, `allocate` may pass the limit, with a warning.
  [[nodiscard]] std::shared_ptr<void> overdraw();
  /// Whether the arena could hold `bytes` in all.
  [[nodiscard]] bool has_room(std::int64_t bytes) const;
  /// Whether `allocate` would have to map more, and so leave the machine less than a margin.
  [[nodiscard]] bool would_crowd(std::int64_t bytes, Fit fit) const;
  /// For tests: any arena that has mapped this much is at the margin.
  static inline std::optional<std::int64_t> crowded_from_bytes;
  /// About how much it maps to hold `bytes` in buffers of a typical size.
  [[nodiscard]] static std::int64_t bytes_for(std::int64_t bytes, std::int64_t typical_bytes);
  /// How much more the machine can spare, whatever the limit.
  [[nodiscard]] static std::int64_t unmapped_room_bytes();
  /// The text that ends its errors.
  void set_advice(std::string advice) { advice_ = std::move(advice); }
  [[nodiscard]] const std::string& advice() const { return advice_; }
  [[nodiscard]] std::int64_t limit_bytes() const { return limit_bytes_; }
  [[nodiscard]] std::int64_t mapped_bytes() const { return mapped_bytes_; }

 private:
  struct Mapping {
    HostMapping memory;
    std::int64_t leases = 0;
  };

  using FreeBuffers = absl::btree_map<std::int64_t, std::vector<std::unique_ptr<HostBuffer>>>;

  bool make_room(std::int64_t bytes);
  char* map(std::int64_t bytes);
  /// These two return null if they cannot.
  static std::unique_ptr<HostBuffer> reuse(FreeBuffers& free, std::int64_t least_bytes,
                                           std::int64_t most_bytes);
  std::unique_ptr<HostBuffer> make(std::int64_t bytes);
  std::unique_ptr<HostBuffer> take_by_size(std::int64_t bytes, bool loose);
  Lease lease(std::unique_ptr<HostBuffer> buffer);

  // The pool (arena_pool.cpp). With `insist`, it may trim, crowd the machine and overdraw.
  bool grow_pool(std::int64_t bytes, bool insist);
  std::unique_ptr<HostBuffer> take_from_pool(std::int64_t bytes, bool insist);
  void return_to_pool(std::unique_ptr<HostBuffer> buffer);
  void remove_from_pool(const char* mapping);

  std::shared_ptr<DeviceState> device_;
  std::int64_t limit_bytes_;
  std::string advice_;
  absl::flat_hash_map<char*, Mapping> mappings_;
  /// Both are by size.
  FreeBuffers free_exact_;
  FreeBuffers free_loose_;
  Ranges<PoolTag> pool_;
  /// The slab that new small buffers are cut from.
  char* slab_ = nullptr;
  char* slab_next_ = nullptr;
  std::int64_t slab_left_bytes_ = 0;
  std::int64_t mapped_bytes_ = 0;
  std::int64_t used_bytes_ = 0;
  std::int64_t peak_used_bytes_ = 0;
  int overdrafts_ = 0;
  bool pooled_ = false;
  bool warned_overdraft_ = false;
  bool warned_unpinned_ = false;
};

}  // namespace twinmem::detail
