#include <algorithm>
#include <bit>

#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/base/rounding.h>
#include <twinmem/stateful_tensor/detail/host/arena.h>
#include <twinmem/stateful_tensor/detail/host/arena_forecast.h>
#include <twinmem/stateful_tensor/detail/host/memory.h>
#include <twinmem/stateful_tensor/size.h>

namespace twinmem::detail {
namespace {

constexpr std::int64_t kMostSlabBytes = std::int64_t{2} << 20;
/// Under a small limit, slabs are this part of it, so that their unused ends do not eat it up.
constexpr std::int64_t kSlabsPerLimit = 64;
constexpr std::int64_t kLeastBuffersInSlab = 8;
constexpr std::int64_t kLeastOwnMappingBytes = std::int64_t{256} << 10;
constexpr std::int64_t kClassesPerDoubling = 16;
/// Left to the rest of the process, so that it gets an error from us and not a kill from the
/// kernel.
constexpr std::int64_t kReserveBytes = std::int64_t{256} << 20;
/// Copies that are merely useful leave more: this part of the RAM, up to a bound. A data loader, a
/// compiler or a save may need it at any moment.
constexpr std::int64_t kMarginsInRam = 16;
constexpr std::int64_t kMostMarginBytes = std::int64_t{4} << 30;

/// A loose buffer is at most this many times the size that is asked for.
constexpr std::int64_t kMostLooseExcess = 32;

std::int64_t relative_step(std::int64_t bytes) {
  const auto power = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(bytes)));
  return std::max(HostArena::kAlignment, power / kClassesPerDoubling);
}

/// The step between the size classes near `bytes`.
std::int64_t class_step(std::int64_t bytes) {
  return bytes >= kLeastOwnMappingBytes ? host_page_bytes() : relative_step(bytes);
}

std::int64_t class_bytes(std::int64_t bytes, HostArena::Fit fit) {
  bytes = std::max<std::int64_t>(bytes, 1);
  return round_up(bytes, fit == HostArena::Fit::Loose ? relative_step(bytes) : class_step(bytes));
}

std::int64_t margin_bytes() {
  return std::min(physical_host_bytes() / kMarginsInRam, kMostMarginBytes);
}

/// Free buffers of sizes that are no longer asked for must not pile up.
bool piled_up(std::int64_t free_bytes, std::int64_t peak_used_bytes) {
  return free_bytes > peak_used_bytes + kMostSlabBytes;
}

}  // namespace

void HostArena::Return::operator()(HostBuffer* buffer) const {
  const Lock lock;
  arena->used_bytes_ -= buffer->bytes;
  --arena->mappings_.at(buffer->mapping).leases;
  if (arena->pooled_) return arena->return_to_pool(std::unique_ptr<HostBuffer>(buffer));
  (buffer->loose ? arena->free_loose_ : arena->free_exact_)[buffer->bytes].emplace_back(buffer);
}

HostArena::~HostArena() {
  if (mappings_.empty() || in_forked_child()) return;
  const Lock lock;
  try {
    device_->streams().synchronize();
    for (const auto& [data, mapping] : mappings_) unmap_host(device_->backend(), mapping.memory);
  } catch (const std::exception& error) {
    log(LogLevel::Info, "could not release pinned memory: ", error.what());
  }
}

std::int64_t HostArena::unmapped_room_bytes() {
  return std::max<std::int64_t>(available_host_bytes() - kReserveBytes, 0);
}

std::int64_t HostArena::bytes_for(std::int64_t bytes, std::int64_t typical_bytes) {
  typical_bytes = std::max<std::int64_t>(typical_bytes, 1);
  const std::int64_t rounded =
      bytes + divide_up(bytes, typical_bytes) * std::max(kAlignment, class_step(typical_bytes) / 2);
  return rounded + std::min(2 * rounded / kSlabsPerLimit, 2 * kMostSlabBytes);
}

bool HostArena::has_room(std::int64_t bytes) const {
  return bytes <= mapped_bytes_ ||
         (bytes <= limit_bytes_ && bytes - mapped_bytes_ <= unmapped_room_bytes());
}

bool HostArena::would_crowd(std::int64_t bytes, Fit fit) const {
  bytes = class_bytes(bytes, fit);
  const bool reusable = fit == Fit::Loose ? free_loose_.lower_bound(bytes) != free_loose_.end()
                                          : free_exact_.contains(bytes);
  if (reusable || bytes < kLeastOwnMappingBytes) return false;
  if (crowded_from_bytes) return mapped_bytes_ >= *crowded_from_bytes;
  const std::int64_t margin = margin_bytes();
  // An arena that is smaller than the margin has little to give.
  return mapped_bytes_ > margin && bytes + margin > available_host_bytes();
}

std::int64_t HostArena::spare_bytes() const {
  if (crowded_from_bytes) return *crowded_from_bytes - mapped_bytes_;
  return available_host_bytes() - margin_bytes();
}

std::shared_ptr<void> HostArena::overdraw() {
  ++overdrafts_;
  return {nullptr, [self = shared_from_this()](void* /*nothing*/) { --self->overdrafts_; }};
}

bool HostArena::make_room(std::int64_t bytes) {
  const auto fits = [&] {
    return mapped_bytes_ + bytes <= limit_bytes_ && bytes <= unmapped_room_bytes();
  };
  if (!piled_up(mapped_bytes_ - used_bytes_, peak_used_bytes_) && fits()) return true;
  trim();
  if (fits()) return true;
  if (overdrafts_ == 0 || bytes > available_host_bytes()) return false;
  if (!std::exchange(warned_overdraft_, true)) {
    log(LogLevel::Warning,
        "the host is full, but the updates of the last step must run before its ",
        "weights can be read or saved. They take more host memory than is allowed");
  }
  return true;
}

char* HostArena::map(std::int64_t bytes) {
  const HostMapping memory = map_host(device_->backend(), bytes);
  if (!memory.pinned && !std::exchange(warned_unpinned_, true)) {
    log(LogLevel::Warning, "could not pin host memory beyond ", format_bytes(mapped_bytes_),
        ". Training goes on, with slower copies");
  }
  mappings_[memory.data] = {memory};
  mapped_bytes_ += bytes;
  return memory.data;
}

std::unique_ptr<HostBuffer> HostArena::reuse(FreeBuffers& free, std::int64_t least_bytes,
                                             std::int64_t most_bytes) {
  const auto found = free.lower_bound(least_bytes);
  if (found == free.end() || found->first > most_bytes) return nullptr;
  std::unique_ptr<HostBuffer> buffer = std::move(found->second.back());
  found->second.pop_back();
  if (found->second.empty()) free.erase(found);
  return buffer;
}

std::unique_ptr<HostBuffer> HostArena::make(std::int64_t bytes) {
  const bool small = bytes < kLeastOwnMappingBytes;
  if (small && bytes <= slab_left_bytes_) {
    slab_left_bytes_ -= bytes;
    char* data = std::exchange(slab_next_, slab_next_ + bytes);
    return std::make_unique<HostBuffer>(HostBuffer{.data = data, .bytes = bytes, .mapping = slab_});
  }
  // A slab holds a whole number of such buffers, since more of the same size are likely to come.
  const std::int64_t usual = small ? std::min(kMostSlabBytes, limit_bytes_ / kSlabsPerLimit) : 0;
  // Slabs of a few buffers would save little, and could not be given back while partly in use.
  const bool alone = bytes % host_page_bytes() == 0 && usual / bytes < kLeastBuffersInSlab;
  const std::int64_t count = alone ? 1 : std::max<std::int64_t>(usual / bytes, 1);
  const std::int64_t mapped = round_up(count * bytes, host_page_bytes());
  if (!make_room(mapped)) return nullptr;
  char* data = map(mapped);
  if (mapped - bytes > slab_left_bytes_) {
    slab_ = data;
    slab_next_ = data + bytes;
    slab_left_bytes_ = mapped - bytes;
  }
  return std::make_unique<HostBuffer>(HostBuffer{.data = data, .bytes = bytes, .mapping = data});
}

std::unique_ptr<HostBuffer> HostArena::take_by_size(std::int64_t bytes, bool loose) {
  std::unique_ptr<HostBuffer> buffer = loose ? reuse(free_loose_, bytes, kMostLooseExcess * bytes)
                                             : reuse(free_exact_, bytes, bytes);
  if (!buffer) buffer = make(bytes);
  // What is still free after a trim lies in slabs that are partly in use.
  if (!buffer) buffer = reuse(free_exact_, bytes, kLeastOwnMappingBytes);
  if (!buffer) buffer = reuse(free_loose_, bytes, kLeastOwnMappingBytes);
  return buffer;
}

HostArena::Lease HostArena::allocate(std::int64_t bytes, Fit fit) {
  Lock::check_held();
  const bool loose = fit == Fit::Loose;
  if (!pooled_) bytes = class_bytes(bytes, fit);
  std::unique_ptr<HostBuffer> buffer =
      pooled_ ? take_from_pool(bytes, true) : take_by_size(bytes, loose);
  if (!buffer) {
    fail<HostMemoryError>(
        "cannot get ", format_bytes(bytes), " more of host memory for ",
        loose ? "activations. They and the model data hold " : "model data, which holds ",
        format_bytes(mapped_bytes_), " there: ",
        limit_bytes_ - mapped_bytes_ < unmapped_room_bytes()
            ? text("host_limit is ", format_bytes(limit_bytes_))
            : text("only ", format_bytes(available_host_bytes()), " of RAM is available"),
        ". Allow more host memory or more device memory",
        pooled_ ? "" : ", or let disk= name a folder to spill to", advice_);
  }
  buffer->loose = loose;
  return lease(std::move(buffer));
}

HostArena::Lease HostArena::lease(std::unique_ptr<HostBuffer> buffer) {
  ++mappings_.at(buffer->mapping).leases;
  used_bytes_ += buffer->bytes;
  peak_used_bytes_ = std::max(peak_used_bytes_, used_bytes_);
  return {buffer.release(), Return{shared_from_this()}};
}

void HostArena::trim() {
  Lock::check_held();
  const auto idle = [](const auto& entry) { return entry.second.leases == 0; };
  if (std::ranges::none_of(mappings_, idle)) return;
  device_->streams().synchronize();
  for (FreeBuffers* free : {&free_exact_, &free_loose_}) {
    for (auto& [bytes, buffers] : *free) {
      std::erase_if(buffers,
                    [&](const auto& each) { return idle(*mappings_.find(each->mapping)); });
    }
    absl::erase_if(*free, [](const auto& entry) { return entry.second.empty(); });
  }
  for (auto next = mappings_.begin(); next != mappings_.end();) {
    const auto at = next++;
    if (!idle(*at)) continue;
    const HostMapping memory = mappings_.extract(at).mapped().memory;
    if (pooled_) remove_from_pool(memory.data);
    if (memory.data == slab_) slab_left_bytes_ = 0;
    mapped_bytes_ -= memory.bytes;
    unmap_host(device_->backend(), memory);
  }
}

void ArenaForecast::take(std::int64_t holder, std::int64_t bytes, bool loose) {
  if (held_.contains(holder)) return;
  bytes = class_bytes(bytes, loose ? HostArena::Fit::Loose : HostArena::Fit::Exact);
  auto& free = loose ? free_loose_ : free_exact_;
  const auto found = free.lower_bound(bytes);
  if (found != free.end() && *found <= (loose ? kMostLooseExcess * bytes : bytes)) {
    bytes = *found;
    free.erase(found);
  } else {
    if (piled_up(mapped_bytes_ - used_bytes_, peak_used_bytes_)) {
      free_exact_.clear();
      free_loose_.clear();
      mapped_bytes_ = used_bytes_;
    }
    peak_mapped_bytes_ = std::max(peak_mapped_bytes_, mapped_bytes_ += bytes);
  }
  held_[holder] = {bytes, loose};
  peak_used_bytes_ = std::max(peak_used_bytes_, used_bytes_ += bytes);
}

void ArenaForecast::give_back(std::int64_t holder) {
  const auto node = held_.extract(holder);
  if (node.empty()) return;
  const auto [bytes, loose] = node.mapped();
  (loose ? free_loose_ : free_exact_).insert(bytes);
  used_bytes_ -= bytes;
}

std::int64_t ArenaForecast::room_bytes() {
  return HostArena::unmapped_room_bytes();
}

}  // namespace twinmem::detail
