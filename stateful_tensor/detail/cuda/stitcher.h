#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include <twinmem/stateful_tensor/detail/base/mutex.h>
#include <twinmem/stateful_tensor/detail/cuda/cache.h>

// Note [Stitching]
// ~~~~~~~~~~~~~~~~
// Evictions leave many holes in PyTorch's cache, and a large request, such as the logits of a loss,
// may fit in none of them. PyTorch would then flush its cache: it waits for the GPU, unmaps the
// free pages and maps them again in one row. That wait empties the GPU's queue.
//
// Stitching gets the same row of pages without the wait:
//
//     the cache   | used | hole A | used |  hole B  | used |
//     its pages      . [1][2] .      . [3][4][5] .
//     the stitch  [1][2][3][4][5]    at new addresses
//
// 1. The stitcher takes the holes from PyTorch as ordinary allocations. So nobody else gets them,
//    and PyTorch's rules for streams keep holding.
// 2. It maps the pages that lie wholly inside them a second time, side by side. The ends of a hole
//    that fill no page are wasted while the stitch lives. They are its *excess*.
// 3. A free gives the holes back at once. The second mapping stays until the GPU has finished with
//    it, and until then it keeps its pages from the driver, even through a flush.
// 4. The driver takes milliseconds to map a gigabyte, and a loss makes and frees several tensors of
//    one size. So the latest mappings stay longer, and serve again if all their pages are still
//    free.
namespace twinmem::detail {

/// Serves a request from the pages of several holes. See Note [Stitching]. One stitcher serves one
/// device, and must outlive what it hands out. Any thread may call it.
class Stitcher {
 public:
  /// With neither data nor missing bytes, the request is best left to PyTorch.
  struct Attempt {
    c10::DataPtr data;
    /// How much must be evicted first, since not even a flush would yield enough pages.
    std::int64_t missing_bytes = 0;
  };

  struct Hole {
    std::uintptr_t address = 0;
    std::int64_t bytes = 0;
  };

  explicit Stitcher(DeviceCache& cache);
  ~Stitcher();

  [[nodiscard]] bool can_stitch() const;
  /// Allocates for the current stream. The cache may still grow by `growth_bytes`.
  Attempt allocate(std::int64_t bytes, std::int64_t growth_bytes);
  /// Returns false, and does nothing, if no stitcher made `data`.
  static bool record_stream(const c10::DataPtr& data, c10::Stream stream);
  [[nodiscard]] bool contains(const void* data);
  /// Call it when another GPU has been given access to the cache.
  void copy_access();

  /// What PyTorch counts as allocated beyond the sizes that were asked for.
  [[nodiscard]] std::int64_t excess_bytes() const { return excess_bytes_; }
  /// Unmaps all freed stitches, once the GPU has finished with them. Returns whether there were
  /// any.
  bool unmap_freed();
  /// How often `unmap_freed` has held its caller.
  [[nodiscard]] std::int64_t waits() const { return waits_; }

 private:
  struct Stitch;

  static void free(void* stitch);
  c10::DataPtr stitch(std::int64_t bytes, const std::vector<Hole>& holes);
  c10::DataPtr reuse(std::int64_t bytes, const std::vector<Hole>& holes);
  c10::DataPtr hand_out(std::unique_ptr<Stitch> stitch);
  void unmap_oldest();

  DeviceCache& cache_;
  Mutex mutex_;
  /// In the order in which they were last handed out.
  std::vector<std::unique_ptr<Stitch>> stitches_;
  std::atomic<std::int64_t> excess_bytes_{0};
  std::atomic<std::int64_t> waits_{0};
  std::atomic<int> freed_count_{0};
  std::atomic<bool> driver_refused_{false};
};

}  // namespace twinmem::detail
