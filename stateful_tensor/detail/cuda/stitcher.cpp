#include <algorithm>
#include <functional>
#include <mutex>

#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/base/rounding.h>
#include <twinmem/stateful_tensor/detail/cuda/stitcher.h>

namespace twinmem::detail {
namespace {

using SpanState = DeviceCache::SpanState;

/// The free part of the cache, as a large allocation on the current stream sees it.
struct Survey {
  /// The sizes of the holes of a page or more, the largest first.
  std::vector<std::int64_t> holes;
  /// The whole pages in those holes.
  std::int64_t page_bytes = 0;
  /// What only a flush would yield: the cache of other streams, and frees that wait for a stream.
  std::int64_t flush_bytes = 0;
};

Survey survey(const DeviceCache& cache) {
  Survey found;
  const std::int64_t page = cache.page_bytes();
  for (const DeviceCache::Segment& segment : cache.segments()) {
    const bool in_use =
        std::ranges::count(segment.spans, SpanState::Allocated, &DeviceCache::Span::state) > 0;
    const bool flushed_whole = !in_use && !(segment.usable && segment.expandable);
    std::int64_t offset = 0;
    for (const auto& [bytes, state] : segment.spans) {
      const std::int64_t first_page = divide_up(offset, page);
      offset += bytes;
      if (state == SpanState::Allocated) continue;
      const bool hole = segment.usable && state == SpanState::Free;
      if (hole && bytes >= page) found.holes.push_back(bytes);
      const std::int64_t whole = std::max<std::int64_t>(offset / page - first_page, 0) * page;
      if (flushed_whole) {
        found.flush_bytes += bytes;
      } else if (segment.expandable && hole) {
        found.page_bytes += whole;
      } else if (segment.expandable) {
        found.flush_bytes += state == SpanState::Pending ? bytes : whole;
      }
    }
  }
  std::sort(found.holes.begin(), found.holes.end(), std::greater());
  return found;
}

}  // namespace

struct Stitcher::Stitch {
  Stitcher* owner = nullptr;
  /// Ordinary allocations from PyTorch. It is empty once the stitch is freed.
  std::vector<c10::DataPtr> holes;
  std::int64_t excess_bytes = 0;
  std::unique_ptr<PageMapping> mapping;
};

Stitcher::Stitcher(DeviceCache& cache) : cache_(cache) {}

Stitcher::~Stitcher() = default;

bool Stitcher::needed_for(std::int64_t bytes) const {
  return !driver_refused_ && cache_.has_pages() && cache_.largest_hole_bytes() < bytes;
}

Stitcher::Attempt Stitcher::allocate(std::int64_t bytes, std::int64_t growth_bytes) {
  Survey free = survey(cache_);
  // New memory need not start or end with a page, so one page of it is not counted on.
  const std::int64_t new_pages = growth_bytes / cache_.page_bytes() - 1;
  if (new_pages > 0) {
    free.holes.push_back((new_pages + 1) * cache_.page_bytes());
    free.page_bytes += new_pages * cache_.page_bytes();
  }
  if (free.page_bytes < bytes) {
    return {{}, std::max<std::int64_t>(bytes - free.page_bytes - free.flush_bytes, 0)};
  }
  unmap_freed(false);
  try {
    return {stitch(bytes, free.holes)};
  } catch (const c10::OutOfMemoryError&) {
    return {};
  } catch (const DeviceError& error) {
    driver_refused_ = true;
    log(LogLevel::Warning, error.what(), ". Training goes on, and flushes the cache more often");
    return {};
  }
}

/// PyTorch takes the smallest hole that fits, so asking for a hole's size gets that hole or one of
/// the same size. The pages are read from what it really gave.
c10::DataPtr Stitcher::stitch(std::int64_t bytes, const std::vector<std::int64_t>& hole_sizes) {
  auto made = std::make_unique<Stitch>(Stitch{.owner = this, .excess_bytes = -bytes});
  const std::int64_t page_bytes = cache_.page_bytes();
  std::vector<Page> pages;
  // Holes without a whole page are held until the end, or PyTorch would give them again.
  std::vector<c10::DataPtr> useless;
  std::int64_t missing = bytes;
  for (auto next = hole_sizes.begin(); next != hole_sizes.end() && missing > 0; ++next) {
    const std::int64_t size = std::min(*next, round_up(missing, page_bytes) + page_bytes);
    c10::DataPtr hole = cache_.allocate(size);
    const std::vector<Page> found = cache_.whole_pages(hole.get(), size);
    (found.empty() ? useless : made->holes).push_back(std::move(hole));
    if (!found.empty()) made->excess_bytes += size;
    for (const Page& page : found) {
      if (missing <= 0) break;
      pages.push_back(page);
      missing -= static_cast<std::int64_t>(page.bytes);
    }
  }
  if (missing > 0) return {};
  made->mapping = cache_.map(pages);
  log(LogLevel::Debug, "stitched ", bytes, " bytes from ", made->holes.size(), " holes, with ",
      made->excess_bytes, " to spare");
  const std::scoped_lock lock(mutex_);
  Stitch& kept = *stitches_.emplace_back(std::move(made));
  excess_bytes_ += kept.excess_bytes;
  return {kept.mapping->data(), &kept, &Stitcher::free, cache_.device()};
}

void Stitcher::free(void* stitch) {
  Stitch& freed = *static_cast<Stitch*>(stitch);
  Stitcher& owner = *freed.owner;
  // They return to PyTorch after the mutex is released.
  std::vector<c10::DataPtr> holes;
  const std::scoped_lock lock(owner.mutex_);
  holes.swap(freed.holes);
  owner.excess_bytes_ -= freed.excess_bytes;
  ++owner.freed_count_;
}

bool Stitcher::record_stream(const c10::DataPtr& data, c10::Stream stream) {
  if (data.get_deleter() != &Stitcher::free) return false;
  Stitch& stitch = *static_cast<Stitch*>(data.get_context());
  for (const c10::DataPtr& hole : stitch.holes) stitch.owner->cache_.record_stream(hole, stream);
  const std::scoped_lock lock(stitch.owner->mutex_);
  stitch.mapping->used_on(stream);
  return true;
}

bool Stitcher::contains(const void* data) {
  const std::scoped_lock lock(mutex_);
  return std::any_of(stitches_.begin(), stitches_.end(),
                     [&](const auto& stitch) { return stitch->mapping->contains(data); });
}

void Stitcher::copy_access() {
  const std::scoped_lock lock(mutex_);
  for (const auto& stitch : stitches_) {
    if (!stitch->holes.empty()) stitch->mapping->copy_access();
  }
}

bool Stitcher::unmap_freed(bool wait) {
  if (freed_count_ == 0) return false;
  const std::scoped_lock lock(mutex_);
  const auto finished = [&](const std::unique_ptr<Stitch>& stitch) {
    if (!stitch->holes.empty()) return false;
    if (stitch->mapping->idle()) return true;
    if (!wait) return false;
    ++waits_;
    stitch->mapping->wait_until_idle();
    return true;
  };
  for (auto at = stitches_.begin(); at != stitches_.end();) {
    const bool done = finished(*at);
    at = done ? stitches_.erase(at) : std::next(at);
    if (done) --freed_count_;
  }
  return true;
}

}  // namespace twinmem::detail
