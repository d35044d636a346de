#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <memory>

#include <absl/functional/function_ref.h>

#include <twinmem/stateful_tensor/detail/cuda/stitcher.h>
#include <twinmem/stateful_tensor/detail/gauge.h>

namespace twinmem::detail {

/// Finds room for the allocations on one GPU. Under the cap it tries, in this order: a hole in
/// PyTorch's cache, stitching, eviction, and only then a flush of the cache, which waits for the
/// GPU. Any thread may call it.
class CudaRoom {
 public:
  CudaRoom(std::unique_ptr<DeviceCache> cache, std::shared_ptr<Gauge> gauge);

  /// The cache can grow to `usable_bytes` of the card's `total_bytes`. An allocation that would
  /// pass `threshold_bytes` asks the gauge for room before it tries.
  void set_limits(std::int64_t total_bytes, std::int64_t usable_bytes,
                  std::int64_t threshold_bytes);

  c10::DataPtr allocate(std::int64_t bytes);
  /// Calls `attempt`, and again after each eviction for as long as it runs out of memory.
  void with_room(std::int64_t bytes, absl::FunctionRef<void()> attempt);

  /// What fragmentation has cost since the last call, counted in flushes. An unplanned eviction
  /// counts as one flush, and so do several small stitches.
  std::int64_t take_strain();
  /// How often a caller was held until the GPU caught up, by a flush or for freed stitches.
  [[nodiscard]] std::int64_t waits() const { return flushes_seen_ + stitcher_.waits(); }
  /// While allocations go to a graph's or a user's pool, the cache's holes are out of reach.
  void pool_opened() { ++open_pools_; }
  void pool_closed();
  /// Waits until no freed stitch keeps pages alive. Returns whether any did.
  bool let_go_of_pages();

  [[nodiscard]] Stitcher& stitcher() { return stitcher_; }

 private:
  /// Reads the cache's levels, and returns the allocated bytes without the stitches' excess.
  std::int64_t measure();
  bool finish_flush(const DeviceCache::Levels& now);
  void check_cap(std::int64_t bytes);
  bool reclaim(std::int64_t bytes);
  bool needs_stitch(std::int64_t bytes);
  c10::DataPtr without_flush(std::int64_t bytes);

  std::unique_ptr<DeviceCache> cache_;
  std::shared_ptr<Gauge> gauge_;
  Stitcher stitcher_;
  std::atomic<std::int64_t> total_bytes_{0};
  std::atomic<std::int64_t> usable_bytes_{std::numeric_limits<std::int64_t>::max()};
  std::atomic<std::int64_t> threshold_bytes_{std::numeric_limits<std::int64_t>::max()};
  // The cache's levels at the last `measure`.
  std::atomic<std::int64_t> allocated_bytes_{0};
  std::atomic<std::int64_t> reserved_bytes_{0};
  /// Some hole is at least this large. It spares most allocations a walk over PyTorch's holes.
  std::atomic<std::int64_t> sure_hole_bytes_{0};
  std::atomic<std::int64_t> flushes_;
  /// Unlike PyTorch's count, the user cannot reset this one.
  std::atomic<std::int64_t> flushes_seen_{0};
  std::atomic<std::int64_t> strain_in_stitches_{0};
  std::atomic<int> open_pools_{0};
};

}  // namespace twinmem::detail
