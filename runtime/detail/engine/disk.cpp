// The part of Engine that is only for a disk below the host. See Note [The disk].
#include <algorithm>

#include <c10/core/CPUAllocator.h>

#include <twinmem/runtime/detail/engine/disk_tier.h>
#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/rounding.h>

namespace twinmem::detail {

void Engine::open_disk(const Limits& limits) {
  if (!limits.disk) {
    if (limits.disk_limit) fail<InvalidArgumentError>("disk_limit needs a folder in disk");
    return;
  }
  // An allocator that has asked for room is in the middle of its own work, and keeps the Lock.
  const auto wait = [this](absl::FunctionRef<void()> work) {
    reclaiming_ ? work() : run_undisturbed(work);
  };
  transfers_.open_disk(DiskFile::create(*limits.disk, limits.disk_limit), wait,
                       payloads_ == Payloads::Explicit);
}

void Engine::check_disk_room(const Growth& growth, std::int64_t away_bytes) const {
  const std::int64_t host_bytes = host_capacity_bytes(growth.freed_host_bytes);
  const std::int64_t largest_bytes = round_up(growth.largest_bytes, host_page_bytes());
  if (largest_bytes > host_bytes) {
    fail<HostMemoryError>("a tensor of ", format_bytes(growth.largest_bytes),
                          " must pass through the host on its way to the disk, but the host may ",
                          "hold ", format_bytes(host_bytes), ". It needs at least ", largest_bytes,
                          " bytes");
  }
  const std::int64_t total = residency_.model_data().bytes() + growth.bytes;
  const std::int64_t unstored = total - growth.stored_bytes;
  // Part of the host is always on its way in or out.
  std::int64_t needed =
      std::min(unstored, std::min(away_bytes, unstored) - host_bytes + 2 * largest_bytes);
  // Each tensor takes whole sectors.
  if (needed > 0) needed += (residency_.id_count() + growth.tensor_count) * host_page_bytes();
  const DiskFile& spill = transfers_.disk()->spill_file();
  const std::int64_t capacity = spill.capacity_bytes();
  if (needed <= capacity) return;
  fail<DiskError>("the model data will take ", format_bytes(total), ", but the device may hold ",
                  format_bytes(limits().room_beside(0)), ", the host ", format_bytes(host_bytes),
                  " and ", spill.path(), " ", format_bytes(capacity),
                  " (by disk_limit or its free space). The disk needs at least ",
                  round_up(needed, host_page_bytes()), " bytes");
}

bool Engine::take_disk_copy(const c10::Storage& storage, std::shared_ptr<DiskCopy> copy) {
  await_turn();
  const Block& block = *Block::of(storage);
  if (block.bytes() != copy->bytes() || entry(block.id()).pins > 0 || exposed(block.id())) {
    return false;
  }
  const Change change(*this);
  transfers_.disk()->take_copy(block.id(), std::move(copy));
  return true;
}

const DiskCopy* Engine::shown_disk_copy(TensorId id) const {
  const Block& block = *transfers_.block(id);
  return block.shows_device() || block.has_host_copy() ? nullptr : block.disk_copy().get();
}

const DiskFile* Engine::own_file(TensorId id) const {
  const Block* block = transfers_.block(id);
  const DiskCopy* copy = block != nullptr ? block->disk_copy().get() : nullptr;
  return copy != nullptr && !copy->file().is_spill() ? &copy->file() : nullptr;
}

void Engine::forget_disk_values(TensorId id) {
  await_turn();
  Block& block = *transfers_.block(id);
  if (!block.only_on_disk()) return;
  const std::shared_ptr<void> held = transfers_.disk()->hold(id);
  transfers_.disk()->reserve_host(block);
  transfers_.disk()->forget(block);
}

c10::Storage Engine::leave_on_disk(const c10::Storage& storage) {
  await_turn();
  Block& block = *Block::of(storage);
  move(block.id(), Place::Host);
  transfers_.disk()->spill(block.id());
  const std::shared_ptr<DiskCopy> copy = block.disk_copy();
  copy->file().check_unchanged();
  const std::int64_t begin = static_cast<const char*>(storage.data()) - block.visible_data();
  const std::shared_ptr<char> memory = copy->file().map_privately(
      copy->offset() + begin, static_cast<std::int64_t>(storage.nbytes()));
  return {c10::Storage::use_byte_size_t(), storage.nbytes(),
          data_kept_by(std::pair(copy, memory), memory.get(), c10::kCPU), c10::GetCPUAllocator(),
          true};
}

void Engine::read_in_place(std::span<const Request> requests, absl::FunctionRef<void()> work) {
  DiskTier* disk = transfers_.disk();
  if (disk == nullptr) return run_undisturbed(work);
  await_turn();
  // One weight can always be read, so that the user can get it out when all is full.
  const std::shared_ptr<void> overdraft = requests.size() == 1 ? overdraw_host() : nullptr;
  std::vector<std::shared_ptr<void>> held;
  for (const Request& request : requests) {
    held.push_back(disk->hold(request.id));
    entry(request.id).on_device ? prepare(request.id, false) : disk->bring_to_host(request.id);
  }
  run_undisturbed(work);
  // The disk's threads follow only the copies of a buffer, not kernels that read it.
  state_.streams().synchronize();
}

}  // namespace twinmem::detail
