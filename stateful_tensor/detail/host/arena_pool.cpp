// The part of HostArena that cuts buffers of any size from a few large mappings.
#include <algorithm>

#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/rounding.h>
#include <twinmem/stateful_tensor/detail/host/arena.h>

namespace twinmem::detail {
namespace {

/// Between these sizes, each new mapping doubles the pool.
constexpr std::int64_t kLeastRegionBytes = std::int64_t{2} << 20;
constexpr std::int64_t kMostRegionBytes = std::int64_t{4} << 30;

std::int64_t number_of(const char* address) {
  return reinterpret_cast<std::intptr_t>(address);
}

char* address_of(std::int64_t number) {
  return reinterpret_cast<char*>(number);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

void PoolTag::merge(const PoolTag& other) {
  for (const auto fence : {&PoolTag::reader, &PoolTag::writer, &PoolTag::worker}) {
    if ((other.*fence).number > (this->*fence).number) this->*fence = other.*fence;
  }
}

bool HostArena::grow_pool(std::int64_t bytes, bool insist) {
  const std::int64_t page = host_page_bytes();
  const std::int64_t least = round_up(bytes, page);
  std::int64_t room = limit_bytes_ - mapped_bytes_;
  if (room >= least) room = std::min(room, spare_bytes());
  std::int64_t size =
      std::max(least, std::clamp(mapped_bytes_, kLeastRegionBytes, kMostRegionBytes));
  // A small last region would be of use to few tensors.
  if (room < size + size / 2) size = room;
  size = size / page * page;
  if (size < least) {
    if (!insist || !make_room(least)) return false;
    size = least;
  }
  pool_.add_region(number_of(map(size)), size);
  return true;
}

std::unique_ptr<HostBuffer> HostArena::take_from_pool(std::int64_t bytes, bool insist) {
  bytes = pooled_bytes(bytes);
  std::optional<std::int64_t> start = pool_.take(bytes);
  if (!start && grow_pool(bytes, insist)) start = pool_.take(bytes);
  if (!start) return nullptr;
  auto& range = pool_.at(*start);
  auto buffer = std::make_unique<HostBuffer>(HostBuffer{.data = address_of(*start),
                                                        .bytes = bytes,
                                                        .reader = range.tag.reader,
                                                        .writer = range.tag.writer,
                                                        .worker = range.tag.worker,
                                                        .mapping = address_of(range.region)});
  range.tag.buffer = buffer.get();
  return buffer;
}

void HostArena::return_to_pool(std::unique_ptr<HostBuffer> buffer) {
  const std::int64_t start = number_of(buffer->data);
  pool_.at(start).tag = {buffer->reader, buffer->writer, buffer->worker};
  pool_.give_back(start);
}

void HostArena::remove_from_pool(const char* mapping) {
  pool_.remove_region(number_of(mapping));
}

std::int64_t HostArena::pooled_bytes(std::int64_t bytes) {
  return round_up(std::max<std::int64_t>(bytes, 1), kAlignment);
}

HostArena::Lease HostArena::try_allocate(std::int64_t bytes) {
  Lock::check_held();
  std::unique_ptr<HostBuffer> buffer = take_from_pool(bytes, false);
  return buffer ? lease(std::move(buffer)) : nullptr;
}

}  // namespace twinmem::detail
