#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <memory>

#include <absl/functional/function_ref.h>

#include <twinmem/stateful_tensor/detail/cuda/cuda_stitcher.h>
#include <twinmem/stateful_tensor/detail/gauge.h>

namespace twinmem::detail {

/// Finds room for the allocations on one GPU. Under the cap it tries, in this order: a hole in
/// PyTorch's cache, stitching, eviction, and only then a flush of the cache, which waits for the
/// GPU.
class CudaRoom {
 public:
  using Stats = c10::CachingDeviceAllocator::DeviceStats;

  CudaRoom(Stitcher::Allocator& allocator, c10::DeviceIndex device, std::shared_ptr<Gauge> gauge);

  /// The cache can grow to `usable_bytes` of the card's `total_bytes`. Past `threshold_bytes`
  /// allocated, an allocation asks the gauge for room before it tries.
  void set_limits(std::int64_t total_bytes, std::int64_t usable_bytes,
                  std::int64_t threshold_bytes);

  c10::DataPtr allocate(std::int64_t bytes);
  /// Calls `attempt`, and again after each eviction for as long as it runs out of memory.
  void with_room(std::int64_t bytes, absl::FunctionRef<void()> attempt);

  /// PyTorch's figures, in which a stitched allocation counts with the size asked for.
  [[nodiscard]] Stats stats() const;
  /// What fragmentation has cost since the last call, in flushes or their like.
  std::int64_t take_strain();

  /// While allocations go to a graph's or a user's pool, the cache's holes are out of reach.
  void pool_opened() { ++open_pools_; }
  void pool_closed();
  /// Waits until no freed allocation keeps pages alive. Returns whether any did.
  bool let_go_of_pages();
  [[nodiscard]] Stitcher& stitcher() { return stitcher_; }

 private:
  std::int64_t measure();
  bool finish_flush(const Stats& now);
  void check_cap(std::int64_t bytes);
  bool reclaim(std::int64_t bytes);
  c10::DataPtr without_flush(std::int64_t bytes);

  Stitcher::Allocator& allocator_;
  c10::DeviceIndex device_;
  std::shared_ptr<Gauge> gauge_;
  Stitcher stitcher_;
  std::atomic<std::int64_t> total_bytes_{0};
  std::atomic<std::int64_t> usable_bytes_{std::numeric_limits<std::int64_t>::max()};
  std::atomic<std::int64_t> threshold_bytes_{std::numeric_limits<std::int64_t>::max()};
  /// As of the last allocation.
  std::atomic<std::int64_t> allocated_bytes_{0};
  std::atomic<std::int64_t> reserved_bytes_{0};
  std::atomic<std::int64_t> flushes_;
  /// In stitches.
  std::atomic<std::int64_t> strain_{0};
  std::atomic<int> open_pools_{0};
};

}  // namespace twinmem::detail
