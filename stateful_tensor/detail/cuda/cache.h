#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

namespace twinmem::detail {

/// A unit of the GPU's physical memory, which the driver maps as a whole, and where it is mapped.
struct Page {
  std::uintptr_t address = 0;
  std::size_t bytes = 0;
};

/// Pages that are mapped a second time, side by side. The mapping keeps them alive, so it must
/// outlive all work on it.
class PageMapping {
 public:
  virtual ~PageMapping() = default;
  [[nodiscard]] virtual void* data() const = 0;
  [[nodiscard]] virtual bool contains(const void* data) const = 0;
  /// Opens the mapping to every GPU that may use the pages at their own addresses.
  virtual void copy_access() const = 0;
  /// Adds a stream to the one that was current when the mapping was made.
  virtual void used_on(c10::Stream stream) = 0;
  /// Whether those streams have finished all that was queued before the first call of this.
  virtual bool idle() = 0;
  virtual void wait_until_idle() = 0;
  /// The mapping is in use again, so the next call of `idle` counts as the first.
  virtual void reopen() = 0;
};

/// PyTorch's caching allocator for one GPU, and the driver's pages under it. `CudaRoom` and
/// `Stitcher` see the GPU only through this class, so the tests can run them on a fake.
class DeviceCache {
 public:
  struct Levels {
    std::int64_t allocated_bytes = 0;
    /// What the cache has taken from the driver, allocated or not.
    std::int64_t reserved_bytes = 0;
    /// How often the allocator has waited for the GPU and emptied its cache to serve a request.
    std::int64_t flushes = 0;
  };

  /// A `Pending` span has been freed, but another stream may still be using it.
  enum class SpanState : std::uint8_t { Free, Pending, Allocated };
  struct Span {
    std::int64_t bytes = 0;
    SpanState state = SpanState::Free;
  };
  /// A stretch of mapped addresses. It starts at a page.
  struct Segment {
    std::uintptr_t address = 0;
    /// It can serve a large allocation on the current stream.
    bool usable = false;
    /// Its pages can be unmapped one by one.
    bool expandable = false;
    std::vector<Span> spans;
  };

  virtual ~DeviceCache() = default;

  /// Throws c10::OutOfMemoryError if a flush does not make room.
  virtual c10::DataPtr allocate(std::int64_t bytes) = 0;
  virtual void record_stream(const c10::DataPtr& data, c10::Stream stream) = 0;
  [[nodiscard]] virtual c10::Device device() const = 0;
  [[nodiscard]] virtual Levels levels() const = 0;
  /// The fraction of the card that the allocator may reserve.
  [[nodiscard]] virtual double memory_fraction() const = 0;
  /// Whether the current stream is being captured into a CUDA graph.
  [[nodiscard]] virtual bool capturing() const = 0;

  /// Whether new segments are expandable. Only those have pages that can be mapped again.
  [[nodiscard]] virtual bool has_pages() const = 0;
  [[nodiscard]] virtual std::int64_t page_bytes() const = 0;
  [[nodiscard]] virtual std::int64_t largest_hole_bytes() const = 0;
  /// All segments but those of private pools.
  [[nodiscard]] virtual std::vector<Segment> segments() const = 0;
  /// The pages that lie wholly inside a range.
  [[nodiscard]] virtual std::vector<Page> whole_pages(const void* data,
                                                      std::int64_t bytes) const = 0;
  /// Throws DeviceError.
  virtual std::unique_ptr<PageMapping> map(std::span<const Page> pages) = 0;
};

}  // namespace twinmem::detail
