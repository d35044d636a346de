#include <algorithm>
#include <functional>
#include <mutex>
#include <optional>

#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDAEvent.h>

#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/base/rounding.h>
#include <twinmem/stateful_tensor/detail/cuda/cuda_pages.h>
#include <twinmem/stateful_tensor/detail/cuda/cuda_stitcher.h>

namespace twinmem::detail {
namespace {

using c10::CachingAllocator::AcceleratorAllocatorConfig;
using c10::cuda::CUDAStream;

std::int64_t page_bytes() {
  return static_cast<std::int64_t>(AcceleratorAllocatorConfig::large_segment_size());
}

/// The free part of the cache, as a large allocation on one stream sees it.
struct Survey {
  /// Of a page or more, the largest first.
  std::vector<std::int64_t> holes;
  std::int64_t own_page_bytes = 0;
  /// What only a flush would yield: the cache of other streams, and frees that wait for a stream.
  std::int64_t flush_bytes = 0;
};

Survey survey(Stitcher::Allocator& allocator, const CUDAStream& stream) {
  Survey found;
  const std::int64_t page = page_bytes();
  for (const auto& segment : allocator.snapshot({0, 0}, false).segments) {
    if (segment.device != stream.device_index()) continue;
    if (segment.owner_private_pool_id != c10::MempoolId_t{0, 0}) continue;
    const bool own = segment.is_large && segment.stream == stream.stream();
    if (segment.allocated_size == 0 && !(own && segment.is_expandable)) {
      found.flush_bytes += static_cast<std::int64_t>(segment.total_size);
    }
    std::int64_t offset = 0;
    for (const auto& block : segment.blocks) {
      const auto bytes = static_cast<std::int64_t>(block.size);
      const std::int64_t first = divide_up(offset, page);
      offset += bytes;
      if (block.allocated) continue;
      if (own && !block.active && bytes >= page) found.holes.push_back(bytes);
      if (!segment.is_expandable) continue;
      const std::int64_t whole = std::max<std::int64_t>(offset / page - first, 0) * page;
      if (own && !block.active) {
        found.own_page_bytes += whole;
      } else if (own || segment.allocated_size > 0) {
        found.flush_bytes += block.active ? bytes : whole;
      }
    }
  }
  std::sort(found.holes.begin(), found.holes.end(), std::greater());
  return found;
}

}  // namespace

struct Stitcher::Stitch {
  Stitcher* owner = nullptr;
  /// The holes, taken from PyTorch as ordinary allocations. Empty once freed.
  std::vector<c10::DataPtr> holes;
  std::int64_t excess_bytes = 0;
  std::optional<PageView> view;
  std::vector<CUDAStream> streams;
  /// One for each stream, recorded at some time after the free.
  std::vector<c10::cuda::CUDAEvent> ends;
};

Stitcher::Stitcher(Allocator& allocator, c10::DeviceIndex device)
    : allocator_(allocator), device_(device), usable_(allocator.name() == "native") {}

Stitcher::~Stitcher() = default;

bool Stitcher::needed_for(std::int64_t bytes) const {
  if (!usable_ || !AcceleratorAllocatorConfig::use_expandable_segments()) return false;
  // From zero, it would ask the driver for the card's free memory.
  std::size_t largest = 1;
  allocator_.cacheInfo(device_, &largest);
  return std::cmp_less(largest, bytes);
}

Stitcher::Attempt Stitcher::allocate(std::int64_t bytes, std::int64_t growth_bytes) {
  Survey free = survey(allocator_, c10::cuda::getCurrentCUDAStream(device_));
  // New memory need not start or end with a page.
  const std::int64_t new_pages = growth_bytes / page_bytes() - 1;
  if (new_pages > 0) {
    free.holes.push_back((new_pages + 1) * page_bytes());
    free.own_page_bytes += new_pages * page_bytes();
  }
  if (free.own_page_bytes < bytes) {
    return {{}, std::max<std::int64_t>(bytes - free.own_page_bytes - free.flush_bytes, 0)};
  }
  unmap_freed(false);
  try {
    return {stitch(bytes, free.holes)};
  } catch (const c10::OutOfMemoryError&) {
    return {};
  } catch (const DeviceError& error) {
    usable_ = false;
    log(LogLevel::Warning, error.what(), ". Training goes on, and flushes the cache more often");
    return {};
  }
}

/// The allocator takes the smallest hole that fits, so asking for a hole's size gets that hole or
/// its like. The pages are read from what it really gave.
c10::DataPtr Stitcher::stitch(std::int64_t bytes, const std::vector<std::int64_t>& sources) {
  auto made = std::make_unique<Stitch>();
  made->owner = this;
  made->excess_bytes = -bytes;
  made->streams = {c10::cuda::getCurrentCUDAStream(device_)};
  std::vector<Page> pages;
  // Held until the end, or the allocator would give them again.
  std::vector<c10::DataPtr> barren;
  std::int64_t missing = bytes;
  for (auto source = sources.begin(); source != sources.end() && missing > 0; ++source) {
    const std::int64_t enough = round_up(missing, page_bytes()) + page_bytes();
    const std::int64_t size = std::min(*source, enough);
    c10::DataPtr hole = allocator_.allocate(size);
    const std::vector<Page> found = whole_pages(hole.get(), size);
    (found.empty() ? barren : made->holes).push_back(std::move(hole));
    if (!found.empty()) made->excess_bytes += size;
    for (const Page& page : found) {
      if (missing <= 0) break;
      pages.push_back(page);
      missing -= static_cast<std::int64_t>(page.bytes);
    }
  }
  if (missing > 0) return {};
  void* data = made->view.emplace(pages).data();
  log(LogLevel::Debug, "stitched ", bytes, " bytes from ", made->holes.size(), " holes, with ",
      made->excess_bytes, " to spare");
  const std::scoped_lock lock(mutex_);
  stitches_.push_back(std::move(made));
  excess_bytes_ += stitches_.back()->excess_bytes;
  return {data, stitches_.back().get(), &Stitcher::free, {c10::kCUDA, device_}};
}

/// The holes can be used again at once, in the order of their stream. The view has to wait.
void Stitcher::free(void* stitch) {
  Stitch& freed = *static_cast<Stitch*>(stitch);
  Stitcher& owner = *freed.owner;
  std::vector<c10::DataPtr> holes;
  const std::scoped_lock lock(owner.mutex_);
  holes.swap(freed.holes);
  owner.excess_bytes_ -= freed.excess_bytes;
  ++owner.freed_count_;
}

bool Stitcher::record_stream(const c10::DataPtr& data, CUDAStream stream) {
  if (data.get_deleter() != &Stitcher::free) return false;
  Stitch& stitch = *static_cast<Stitch*>(data.get_context());
  for (const c10::DataPtr& hole : stitch.holes) {
    stitch.owner->allocator_.recordStream(hole, stream);
  }
  const std::scoped_lock lock(stitch.owner->mutex_);
  if (std::find(stitch.streams.begin(), stitch.streams.end(), stream) == stitch.streams.end()) {
    stitch.streams.push_back(stream);
  }
  return true;
}

bool Stitcher::contains(const void* data) {
  const std::scoped_lock lock(mutex_);
  return std::any_of(stitches_.begin(), stitches_.end(),
                     [&](const auto& stitch) { return stitch->view->contains(data); });
}

void Stitcher::copy_access() {
  const std::scoped_lock lock(mutex_);
  for (const auto& stitch : stitches_) {
    if (!stitch->holes.empty()) stitch->view->copy_access();
  }
}

bool Stitcher::unmap_freed(bool wait) {
  if (freed_count_ == 0) return false;
  const std::scoped_lock lock(mutex_);
  const auto over = [wait](Stitch& stitch) {
    if (!stitch.holes.empty()) return false;
    while (stitch.ends.size() < stitch.streams.size()) {
      c10::cuda::CUDAEvent end;
      end.record(stitch.streams[stitch.ends.size()]);
      stitch.ends.push_back(std::move(end));
    }
    return std::all_of(stitch.ends.begin(), stitch.ends.end(), [wait](const auto& end) {
      if (wait) end.synchronize();
      return end.query();
    });
  };
  for (auto at = stitches_.begin(); at != stitches_.end();) {
    const bool done = over(**at);
    at = done ? stitches_.erase(at) : std::next(at);
    if (done) --freed_count_;
  }
  return true;
}

}  // namespace twinmem::detail
