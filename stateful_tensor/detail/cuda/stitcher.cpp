#include <algorithm>
#include <bit>
#include <functional>
#include <mutex>

#include <absl/cleanup/cleanup.h>

#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/base/rounding.h>
#include <twinmem/stateful_tensor/detail/cuda/stitcher.h>

namespace twinmem::detail {
namespace {

using SpanState = DeviceCache::SpanState;
using Hole = Stitcher::Hole;

/// So many freed stitches stay mapped, to serve again.
constexpr int kKeptMappings = 16;

/// The free part of the cache, as a large allocation on the current stream sees it.
struct Survey {
  /// The holes of a page or more, the largest first.
  std::vector<Hole> holes;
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
      if (hole && bytes >= page) found.holes.push_back({segment.address + offset - bytes, bytes});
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
  std::ranges::sort(found.holes, std::greater(), &Hole::bytes);
  return found;
}

/// The holes that hold the first `bytes` of `pages`. It is empty if one of those pages is not free,
/// or if the holes have so much else in them that a new stitch would waste less.
std::vector<Hole> holes_around(const std::vector<Page>& pages, std::int64_t bytes,
                               const std::vector<Hole>& holes) {
  std::vector<Hole> around;
  std::int64_t missing = bytes;
  std::int64_t waste = -bytes;
  for (auto page = pages.begin(); page != pages.end() && missing > 0; ++page) {
    const auto holds_page = [&](const Hole& hole) {
      return hole.address <= page->address &&
             page->address + page->bytes <= hole.address + hole.bytes;
    };
    missing -= static_cast<std::int64_t>(page->bytes);
    if (std::ranges::any_of(around, holds_page)) continue;
    const auto hole = std::ranges::find_if(holes, holds_page);
    if (hole == holes.end()) return {};
    around.push_back(*hole);
    // Any stitch may lose a page to each hole.
    waste += hole->bytes - static_cast<std::int64_t>(page->bytes);
  }
  return missing <= 0 && waste <= bytes / 4 ? around : std::vector<Hole>();
}

/// PyTorch takes the smallest hole that fits, and the first among equals. So those of the same size
/// that lie before `hole` are taken first, and held in `others`. Null if it gives something else.
c10::DataPtr take_hole(DeviceCache& cache, const Hole& hole, std::vector<c10::DataPtr>& others,
                       const std::vector<Hole>& holes) {
  const auto is = [](const Hole& each, const c10::DataPtr& data) {
    return each.address == std::bit_cast<std::uintptr_t>(data.get());
  };
  while (true) {
    const auto held = std::ranges::find_if(others, std::bind_front(is, hole));
    if (held != others.end()) return std::move(*held);
    const c10::DataPtr& given = others.emplace_back(cache.allocate(hole.bytes));
    const auto expected = [&](const Hole& each) {
      return each.bytes == hole.bytes && is(each, given);
    };
    if (std::ranges::none_of(holes, expected)) return {};
  }
}

}  // namespace

struct Stitcher::Stitch {
  Stitcher* owner = nullptr;
  /// Ordinary allocations from PyTorch. It is empty once the stitch is freed.
  std::vector<c10::DataPtr> holes;
  std::int64_t excess_bytes = 0;
  std::vector<Page> pages;
  std::unique_ptr<PageMapping> mapping;
};

Stitcher::Stitcher(DeviceCache& cache) : cache_(cache) {}

Stitcher::~Stitcher() = default;

bool Stitcher::can_stitch() const {
  return !driver_refused_ && cache_.has_pages();
}

Stitcher::Attempt Stitcher::allocate(std::int64_t bytes, std::int64_t growth_bytes) {
  Survey free = survey(cache_);
  // New memory need not start or end with a page, so one page of it is not counted on.
  const std::int64_t new_pages = growth_bytes / cache_.page_bytes() - 1;
  if (new_pages > 0) {
    free.holes.push_back({.bytes = (new_pages + 1) * cache_.page_bytes()});
    free.page_bytes += new_pages * cache_.page_bytes();
  }
  if (free.page_bytes < bytes) {
    return {{}, std::max<std::int64_t>(bytes - free.page_bytes - free.flush_bytes, 0)};
  }
  try {
    if (c10::DataPtr data = reuse(bytes, free.holes)) return {std::move(data)};
    unmap_oldest();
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
c10::DataPtr Stitcher::stitch(std::int64_t bytes, const std::vector<Hole>& holes) {
  auto made = std::make_unique<Stitch>(Stitch{.owner = this, .excess_bytes = -bytes});
  const std::int64_t page_bytes = cache_.page_bytes();
  // Holes without a whole page are held until the end, or PyTorch would give them again.
  std::vector<c10::DataPtr> useless;
  std::int64_t missing = bytes;
  for (auto next = holes.begin(); next != holes.end() && missing > 0; ++next) {
    const std::int64_t size = std::min(next->bytes, round_up(missing, page_bytes) + page_bytes);
    c10::DataPtr hole = cache_.allocate(size);
    const std::vector<Page> found = cache_.whole_pages(hole.get(), size);
    (found.empty() ? useless : made->holes).push_back(std::move(hole));
    if (!found.empty()) made->excess_bytes += size;
    for (const Page& page : found) {
      if (missing <= 0) break;
      made->pages.push_back(page);
      missing -= static_cast<std::int64_t>(page.bytes);
    }
  }
  if (missing > 0) return {};
  made->mapping = cache_.map(made->pages);
  log(LogLevel::Debug, "stitched ", bytes, " bytes from ", made->holes.size(), " holes, with ",
      made->excess_bytes, " to spare");
  return hand_out(std::move(made));
}

c10::DataPtr Stitcher::reuse(std::int64_t bytes, const std::vector<Hole>& holes) {
  std::vector<Hole> around;
  const auto can_serve = [&](const std::unique_ptr<Stitch>& stitch) {
    if (stitch->holes.empty()) around = holes_around(stitch->pages, bytes, holes);
    return !around.empty();
  };
  std::unique_ptr<Stitch> chosen;
  {
    const std::scoped_lock lock(mutex_);
    const auto found = std::find_if(stitches_.rbegin(), stitches_.rend(), can_serve);
    if (found == stitches_.rend()) return {};
    chosen = std::move(*found);
    stitches_.erase(std::next(found).base());
    --freed_count_;
  }
  // The GPU may still be using the mapping, so it must go back to the list whatever happens.
  absl::Cleanup put_back = [&] {
    const std::scoped_lock lock(mutex_);
    stitches_.insert(stitches_.begin(), std::move(chosen));
    ++freed_count_;
  };
  std::vector<c10::DataPtr> taken;
  std::vector<c10::DataPtr> others;
  chosen->excess_bytes = -bytes;
  for (const Hole& hole : around) {
    if (!taken.emplace_back(take_hole(cache_, hole, others, holes))) return {};
    chosen->excess_bytes += hole.bytes;
  }
  std::move(put_back).Cancel();
  chosen->holes = std::move(taken);
  chosen->mapping->reopen();
  log(LogLevel::Debug, "reused a stitch for ", bytes, " bytes");
  return hand_out(std::move(chosen));
}

c10::DataPtr Stitcher::hand_out(std::unique_ptr<Stitch> stitch) {
  const std::scoped_lock lock(mutex_);
  Stitch& kept = *stitches_.emplace_back(std::move(stitch));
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
  // A freed one could serve again without the new access.
  unmap_freed();
  const std::scoped_lock lock(mutex_);
  for (const auto& stitch : stitches_) {
    if (!stitch->holes.empty()) stitch->mapping->copy_access();
  }
}

void Stitcher::unmap_oldest() {
  const std::scoped_lock lock(mutex_);
  int surplus = freed_count_ - kKeptMappings;
  for (auto at = stitches_.begin(); surplus > 0;) {
    const bool freed = (*at)->holes.empty();
    const bool done = freed && (*at)->mapping->idle();
    at = done ? stitches_.erase(at) : std::next(at);
    if (freed) --surplus;
    if (done) --freed_count_;
  }
}

bool Stitcher::unmap_freed() {
  if (freed_count_ == 0) return false;
  const std::scoped_lock lock(mutex_);
  for (const auto& stitch : stitches_) {
    if (!stitch->holes.empty() || stitch->mapping->idle()) continue;
    ++waits_;
    stitch->mapping->wait_until_idle();
  }
  std::erase_if(stitches_, [](const auto& stitch) { return stitch->holes.empty(); });
  freed_count_ = 0;
  return true;
}

}  // namespace twinmem::detail
