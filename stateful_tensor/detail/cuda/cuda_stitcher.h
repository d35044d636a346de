#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include <c10/cuda/CUDACachingAllocator.h>

#include <twinmem/stateful_tensor/detail/base/mutex.h>

namespace twinmem::detail {

/// Serves an allocation that fits in none of the holes in PyTorch's cache from the pages of
/// several. PyTorch would flush the cache to the same end, but has to wait for the GPU first. One
/// stitcher serves one device, and must outlive what it hands out.
class Stitcher {
 public:
  using Allocator = c10::cuda::CUDACachingAllocator::CUDAAllocator;

  /// With neither data nor missing bytes, the request is best left to PyTorch.
  struct Attempt {
    c10::DataPtr data;
    /// What the free pages lack. A flush would not make up for it.
    std::int64_t missing_bytes = 0;
  };

  Stitcher(Allocator& allocator, c10::DeviceIndex device);
  ~Stitcher();

  /// Whether no hole can take `bytes`, and stitching is possible.
  [[nodiscard]] bool needed_for(std::int64_t bytes) const;
  /// For the current stream. The cache may still grow by `growth_bytes`.
  Attempt allocate(std::int64_t bytes, std::int64_t growth_bytes);

  /// Returns false, and does nothing, if no stitcher made `data`.
  static bool record_stream(const c10::DataPtr& data, c10::cuda::CUDAStream stream);
  [[nodiscard]] bool contains(const void* data);
  /// To be called when another GPU has been given access to the cache.
  void copy_access();

  /// What PyTorch counts as allocated beyond the requests: the parts of pages at the holes' ends.
  [[nodiscard]] std::int64_t excess_bytes() const { return excess_bytes_; }
  /// Unmaps the freed allocations that the GPU is done with, or all of them. Until then they keep
  /// their pages alive, also through a flush. Returns whether there were any.
  bool unmap_freed(bool wait);

 private:
  struct Stitch;

  static void free(void* stitch);
  c10::DataPtr stitch(std::int64_t bytes, const std::vector<std::int64_t>& sources);

  Allocator& allocator_;
  c10::DeviceIndex device_;
  Mutex mutex_;
  std::vector<std::unique_ptr<Stitch>> stitches_;
  std::atomic<std::int64_t> excess_bytes_{0};
  std::atomic<int> freed_count_{0};
  std::atomic<bool> usable_{true};
};

}  // namespace twinmem::detail
