#include <algorithm>
#include <cmath>

#include <c10/util/Exception.h>

#include <twinmem/stateful_tensor/detail/base/rounding.h>
#include <twinmem/stateful_tensor/detail/cuda/room.h>
#include <twinmem/stateful_tensor/size.h>

namespace twinmem::detail {
namespace {

constexpr std::int64_t kMiB = std::int64_t{1} << 20;
/// PyTorch rounds each request up to this.
constexpr std::int64_t kGrainBytes = 512;
/// Each eviction for an allocation frees at least this much, so that few are needed.
constexpr std::int64_t kLeastReclaimBytes = 64 * kMiB;
/// Evicted tensors need not lie side by side, so one round may free no whole page.
constexpr int kMostReclaimRounds = 4;
/// PyTorch serves allocations up to this size from a cache of their own.
constexpr std::int64_t kSmallBytes = kMiB;
/// Larger allocations leave that cache this much room to grow. Otherwise it could grow only by a
/// flush.
constexpr std::int64_t kMostSmallRoomBytes = 64 * kMiB;
constexpr std::int64_t kSmallRoomDivisor = 128;
/// No amount of slack would leave a hole of this size, so stitching such a request is no strain.
constexpr std::int64_t kHugeBytes = 256 * kMiB;
/// About how many stitches cost as much time as a flush or an unplanned eviction.
constexpr std::int64_t kStitchesPerFlush = 8;
/// A prefetched tensor may live for long, and its excess with it. So a prefetch is stitched only
/// while the excess of all stitches is under this part of the memory.
constexpr std::int64_t kMostWasteDivisor = 100;

}  // namespace

CudaRoom::CudaRoom(std::unique_ptr<DeviceCache> cache, std::shared_ptr<Gauge> gauge)
    : cache_(std::move(cache)),
      gauge_(std::move(gauge)),
      stitcher_(*cache_),
      flushes_(cache_->levels().flushes) {}

void CudaRoom::set_limits(std::int64_t total_bytes, std::int64_t usable_bytes,
                          std::int64_t threshold_bytes) {
  total_bytes_ = total_bytes;
  usable_bytes_ = usable_bytes;
  threshold_bytes_ = threshold_bytes;
  measure();
}

std::int64_t CudaRoom::take_strain() {
  measure();
  return strain_in_stitches_.exchange(0) / kStitchesPerFlush;
}

void CudaRoom::pool_closed() {
  // The pool may have been opened before this object was made.
  if (open_pools_ > 0) --open_pools_;
}

bool CudaRoom::let_go_of_pages() {
  // A graph's capture allows no wait.
  return open_pools_ == 0 && stitcher_.unmap_freed();
}

std::int64_t CudaRoom::measure() {
  const DeviceCache::Levels now = cache_->levels();
  if (reserved_bytes_.exchange(now.reserved_bytes) != now.reserved_bytes) sure_hole_bytes_ = 0;
  finish_flush(now);
  return allocated_bytes_ = now.allocated_bytes - stitcher_.excess_bytes();
}

/// A flush cannot free the pages that freed stitches still map. If PyTorch has flushed its cache,
/// this frees those too, and returns whether there were any.
bool CudaRoom::finish_flush(const DeviceCache::Levels& now) {
  // The user can reset the count.
  const std::int64_t flushes = now.flushes - flushes_.exchange(now.flushes);
  if (flushes <= 0) return false;
  sure_hole_bytes_ = 0;
  flushes_seen_ += flushes;
  strain_in_stitches_ += flushes * kStitchesPerFlush;
  return let_go_of_pages();
}

/// PyTorch checks its cap only when the cache grows, and the last page can reach past the cap.
void CudaRoom::check_cap(std::int64_t bytes) {
  if (reserved_bytes_ <= usable_bytes_) return;
  const std::int64_t cap =
      std::llround(cache_->memory_fraction() * static_cast<double>(total_bytes_));
  const std::int64_t room = cap - measure();
  // A new cap can be below what is allocated, and getting under it may take small allocations.
  // Accelerate and others know the error by its first words.
  TORCH_CHECK_WITH(OutOfMemoryError, room < 0 || round_up(bytes, kGrainBytes) <= room,
                   "CUDA out of memory. Tried to allocate ", format_bytes(bytes), ", but only ",
                   format_bytes(room), " of the ", format_bytes(cap), " allowed is free");
}

/// A graph's capture cannot wait for copies, and a prefetch is not worth an eviction.
bool CudaRoom::reclaim(std::int64_t bytes) {
  const bool capturing = open_pools_ > 0 && cache_->capturing();
  return !capturing && !gauge_->prefetching() && gauge_->reclaim(bytes);
}

c10::DataPtr CudaRoom::allocate(std::int64_t bytes) {
  c10::DataPtr data;
  with_room(bytes, [&] {
    data = without_flush(bytes);
    if (!data) data = cache_->allocate(bytes);
  });
  return data;
}

void CudaRoom::with_room(std::int64_t bytes, absl::FunctionRef<void()> attempt) {
  if (!gauge_->watched()) {
    sure_hole_bytes_ = 0;
    let_go_of_pages();
  }
  if (!gauge_->watched() || bytes <= 0) return attempt();
  if (bytes > threshold_bytes_ - allocated_bytes_) {
    const std::int64_t excess = bytes - (threshold_bytes_ - measure());
    if (excess > 0) reclaim(excess);
  }
  for (std::int64_t wanted = std::max(bytes, kLeastReclaimBytes);; wanted += wanted / 2) {
    try {
      check_cap(bytes);
      attempt();
      if (bytes > kSmallBytes) sure_hole_bytes_ -= round_up(bytes, kGrainBytes);
      gauge_->report(measure());
      return;
    } catch (c10::OutOfMemoryError& error) {
      if (finish_flush(cache_->levels()) || reclaim(wanted)) continue;
      if (!gauge_->prefetching()) error.add_context(gauge_->explain(bytes));
      throw;
    }
  }
}

bool CudaRoom::needs_stitch(std::int64_t bytes) {
  if (bytes <= sure_hole_bytes_ || !stitcher_.can_stitch()) return false;
  const std::int64_t largest = cache_->largest_hole_bytes();
  // A stitch takes the largest holes.
  sure_hole_bytes_ = largest < bytes ? 0 : largest;
  return largest < bytes;
}

/// Serves a request for which PyTorch would flush its cache. Null leaves it to PyTorch.
c10::DataPtr CudaRoom::without_flush(std::int64_t bytes) {
  if (bytes <= kSmallBytes || open_pools_ > 0 || !gauge_->watched()) return {};
  const std::int64_t most_bytes =
      usable_bytes_ - std::min(kMostSmallRoomBytes, usable_bytes_ / kSmallRoomDivisor);
  const auto growth_bytes = [&] { return most_bytes - reserved_bytes_; };
  if (bytes <= growth_bytes() || !needs_stitch(bytes)) return {};
  measure();
  if (bytes <= growth_bytes()) return {};

  const bool prefetch = gauge_->prefetching();
  if (bytes < kHugeBytes) ++strain_in_stitches_;
  TORCH_CHECK_WITH(OutOfMemoryError,
                   !prefetch || stitcher_.excess_bytes() < usable_bytes_ / kMostWasteDivisor,
                   "no hole is large enough");
  for (int round = 0; needs_stitch(bytes); ++round) {
    auto [data, missing_bytes] = stitcher_.allocate(bytes, growth_bytes());
    if (data || missing_bytes == 0) return std::move(data);
    TORCH_CHECK_WITH(OutOfMemoryError, !prefetch, "too few pages are free");
    if (round == 0) strain_in_stitches_ += kStitchesPerFlush;
    if (round == kMostReclaimRounds ||
        !reclaim(std::max(missing_bytes, kLeastReclaimBytes << round))) {
      let_go_of_pages();
      break;
    }
  }
  return {};
}

}  // namespace twinmem::detail
