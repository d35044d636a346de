#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include <ATen/Parallel.h>

#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/base/rounding.h>
#include <twinmem/stateful_tensor/detail/host/arena.h>
#include <twinmem/stateful_tensor/detail/host/memory.h>
#include <twinmem/stateful_tensor/size.h>

namespace twinmem::detail {
namespace {

constexpr std::int64_t kHugePageBytes = std::int64_t{2} << 20;
constexpr std::int64_t kLeastOwnMappingBytes = std::int64_t{256} << 10;
/// Left to the rest of the process, so that it gets an error from us and not a kill from the
/// kernel.
constexpr std::int64_t kReserveBytes = std::int64_t{256} << 20;

std::int64_t page_bytes() {
  static const std::int64_t bytes = sysconf(_SC_PAGESIZE);
  return bytes;
}

/// Maps `bytes` at a huge page's boundary, or returns null.
char* map_aligned(std::int64_t bytes) {
  const std::int64_t padding = bytes >= kHugePageBytes ? kHugePageBytes : 0;
  void* mapped =
      mmap(nullptr, bytes + padding, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  auto* data = static_cast<char*>(mapped);
  if (padding == 0) return data;
  const auto address = reinterpret_cast<std::intptr_t>(data);
  const std::int64_t before = round_up(address, kHugePageBytes) - address;
  if (before > 0) munmap(data, before);
  munmap(data + before + bytes, padding - before);
  madvise(data + before, bytes, MADV_HUGEPAGE);
  return data + before;
}

/// Faulting pages in on all threads is several times faster than leaving it to the pinning.
void touch(char* data, std::int64_t bytes) {
  const std::int64_t page = page_bytes();
  at::parallel_for(0, bytes / page, kHugePageBytes / page,
                   [&](std::int64_t begin, std::int64_t end) {
                     for (std::int64_t i = begin; i < end; ++i)
                       static_cast<volatile char*>(data)[i * page] = 0;
                   });
}

}  // namespace

void HostArena::Return::operator()(HostBuffer* buffer) const {
  const Lock lock;
  arena->free_bytes_ += buffer->bytes;
  arena->free_by_size_[buffer->bytes].emplace_back(buffer);
}

HostArena::~HostArena() {
  if (mappings_.empty() || in_forked_child()) return;
  const Lock lock;
  try {
    device_->streams().synchronize();
    while (!mappings_.empty()) unmap(mappings_.begin()->first);
  } catch (const std::exception& error) {
    log(LogLevel::Info, "could not release pinned memory: ", error.what());
  }
}

std::int64_t HostArena::unmapped_room_bytes() {
  return std::max<std::int64_t>(available_host_bytes() - kReserveBytes, 0);
}

void HostArena::check_room(std::int64_t bytes) {
  const auto fits = [&] {
    return mapped_bytes_ + bytes <= limit_bytes_ && bytes <= unmapped_room_bytes();
  };
  // Free buffers of sizes that are no longer asked for must not pile up.
  if (free_bytes_ <= peak_used_bytes_ && fits()) return;
  trim();
  if (fits()) return;
  fail<HostMemoryError>(
      "cannot get ", format_bytes(bytes), " more of host memory for model data, which holds ",
      format_bytes(mapped_bytes_), " there: ",
      mapped_bytes_ + bytes > limit_bytes_
          ? text("host_limit is ", format_bytes(limit_bytes_))
          : text("only ", format_bytes(available_host_bytes()), " of RAM is available"),
      ". Allow more host memory or more device memory");
}

char* HostArena::map(std::int64_t bytes) {
  check_room(bytes);
  char* data = map_aligned(bytes);
  if (data == nullptr) {
    const std::string cause = std::generic_category().message(errno);
    fail<HostMemoryError>("cannot map ", format_bytes(bytes), " of host memory: ", cause);
  }
  touch(data, bytes);
  const bool pinned = device_->backend().pin(data, bytes);
  if (!pinned && !std::exchange(warned_unpinned_, true)) {
    log(LogLevel::Warning, "could not pin host memory beyond ", format_bytes(mapped_bytes_),
        ". Training goes on, with slower copies");
  }
  mappings_[data] = {bytes, pinned};
  mapped_bytes_ += bytes;
  return data;
}

void HostArena::unmap(char* data) {
  const Mapping mapping = mappings_.extract(data).mapped();
  mapped_bytes_ -= mapping.bytes;
  if (mapping.pinned) device_->backend().unpin(data, mapping.bytes);
  munmap(data, mapping.bytes);
}

HostArena::Lease HostArena::allocate(std::int64_t bytes) {
  Lock::check_held();
  const bool large = bytes >= kLeastOwnMappingBytes;
  bytes = round_up(std::max<std::int64_t>(bytes, 1), large ? page_bytes() : kAlignment);
  std::unique_ptr<HostBuffer> buffer;
  if (auto& free = free_by_size_[bytes]; !free.empty()) {
    buffer = std::move(free.back());
    free.pop_back();
    free_bytes_ -= bytes;
  } else if (bytes >= kLeastOwnMappingBytes) {
    buffer = std::make_unique<HostBuffer>(HostBuffer{.data = map(bytes), .bytes = bytes});
  } else {
    if (slab_left_bytes_ < bytes) {
      // Under a small limit, slabs are small too, so that their unused ends do not eat it up.
      const std::int64_t slab_bytes =
          round_up(std::max(bytes, std::min(kHugePageBytes, limit_bytes_ / 64)), page_bytes());
      slab_next_ = map(slab_bytes);
      slab_left_bytes_ = slab_bytes;
    }
    buffer = std::make_unique<HostBuffer>(HostBuffer{.data = slab_next_, .bytes = bytes});
    slab_next_ += bytes;
    slab_left_bytes_ -= bytes;
  }
  peak_used_bytes_ = std::max(peak_used_bytes_, mapped_bytes_ - free_bytes_);
  return {buffer.release(), Return{shared_from_this()}};
}

void HostArena::trim() {
  Lock::check_held();
  bool waited = false;
  for (auto& [bytes, buffers] : free_by_size_) {
    if (bytes < kLeastOwnMappingBytes || buffers.empty()) continue;
    if (!std::exchange(waited, true)) device_->streams().synchronize();
    for (; !buffers.empty(); buffers.pop_back()) {
      unmap(buffers.back()->data);
      free_bytes_ -= bytes;
    }
  }
  absl::erase_if(free_by_size_, [](const auto& entry) { return entry.second.empty(); });
}

}  // namespace twinmem::detail
