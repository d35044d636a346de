#include <algorithm>

#include <twinmem/runtime/detail/engine/transfers.h>
#include <twinmem/runtime/detail/torch/profiler_range.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem::detail {

void Transfers::open_disk(std::shared_ptr<DiskFile> spill, DiskTier::Wait wait,
                          bool seals_spilled) {
  arena().use_pool();
  home_.seals_spilled = seals_spilled;
  disk_ = std::make_unique<DiskTier>(std::move(spill), *this, residency_, accounts_,
                                     home_.device->streams(), std::move(wait));
}

std::shared_ptr<void> Transfers::use_on_host(TensorId id, bool write) {
  if (!disk_) return nullptr;
  disk_->use_on_host(id, write);
  return disk_->hold(id);
}

void Transfers::install(std::unique_ptr<Block> block, Place place, bool exposed) {
  const TensorId id = block->id();
  remove(id);
  if (id >= std::ssize(payloads_)) payloads_.resize(id + 1);
  residency_.set_payload(id, block->bytes(), place);
  payloads_[id] = {std::move(block), exposed};
  note_levels();
}

void Transfers::remove(TensorId id) {
  if (block(id) == nullptr) return;
  payloads_[id].block.reset();
  residency_.clear_payload(id);
}

void Transfers::discard(TensorId id) {
  // The storages go to a block without memory, so that they inherit none from this one.
  if (Block* old = block(id)) new_block(id, 0)->take_storages(*old, 0);
  remove(id);
}

bool Transfers::drop_kept_results() {
  const std::int64_t before = residency_.kept_bytes();
  for (TensorId id = 0; before > 0 && id < std::ssize(payloads_); ++id) {
    if (residency_.entry(id).kept_result && residency_.entry(id).pins == 0) discard(id);
  }
  return residency_.kept_bytes() < before;
}

void Transfers::fetch(TensorId id) {
  const ProfilerRange range("twinmem::fetch");
  Block& moving = *block(id);
  // Allocating may evict other tensors, which must not take this one's host copy.
  const std::shared_ptr<void> held = disk_ ? disk_->hold(id) : nullptr;
  if (disk_) disk_->note_fetch(id);
  if (moving.only_on_disk()) disk_->bring_to_host(id);
  // A block with no copy anywhere is a new tensor, which needs memory and no values.
  if (!moving.on_device() && !moving.has_host_copy() && !moving.borrows()) {
    moving.take_device_memory(home_.device->backend().allocate(moving.bytes()).data);
  } else if (!moving.on_device()) {
    if (log_enabled(LogLevel::Debug)) log(LogLevel::Debug, "fetch ", residency_.name(id));
    reserve_host(moving);
    moving.fetch();
    accounts_.count_move(Place::Device, residency_.entry(id).kind, moving.bytes());
  }
  residency_.moved(id, Place::Device);
  note_levels();
  if (exposed(id)) {
    moving.prepare(true);
    residency_.mark_dirty(id);
  }
}

void Transfers::write_back(TensorId id) {
  const ProfilerRange range("twinmem::write_back");
  Block& moving = *block(id);
  if (log_enabled(LogLevel::Debug)) log(LogLevel::Debug, "write back ", residency_.name(id));
  if (disk_) {
    disk_->reserve_host(moving);
    disk_->forget(moving);
    disk_->note_write_back(id);
  }
  moving.write_back();
  accounts_.count_move(Place::Host, residency_.entry(id).kind, moving.bytes());
  residency_.written_back(id);
  note_levels();
}

void Transfers::reserve_for_dirty(std::span<const TensorId> ids) {
  for (const TensorId id : ids) {
    if (block(id) == nullptr || !block(id)->on_device()) continue;
    if (exposed(id) || written_unannounced_(id)) {
      residency_.mark_dirty(id);
    }
    if (residency_.entry(id).dirty) reserve_host(*block(id), ids);
  }
}

void Transfers::replicate(std::span<const TensorId> ids) {
  try {
    reserve_for_dirty(ids);
  } catch (const HostMemoryError&) {
    if (!drop_kept_results()) throw;
    reserve_for_dirty(ids);
  }
  for (const TensorId id : ids) {
    if (residency_.entry(id).dirty) write_back(id);
  }
}

void Transfers::evict(std::span<const TensorId> ids) {
  // A host with a disk below it may be smaller than what leaves at once.
  if (disk_ && ids.size() > 1) {
    for (const TensorId& id : ids) evict({&id, 1});
    return;
  }
  replicate(ids);
  for (const TensorId id : ids) {
    if (block(id) == nullptr || !block(id)->on_device()) continue;
    if (log_enabled(LogLevel::Debug)) log(LogLevel::Debug, "evict ", residency_.name(id));
    if (disk_) disk_->before_eviction(id);
    block(id)->drop();
    residency_.moved(id, Place::Host);
    accounts_.count_eviction();
    if (disk_) disk_->after_eviction(id);
  }
}

void Transfers::reserve_host(Block& block, std::span<const TensorId> except) {
  if (disk_) return disk_->reserve_host(block);
  if (block.host_copy_would_crowd()) release_replicas(except);
  try {
    block.reserve_host();
  } catch (const HostMemoryError&) {
    if (!release_replicas(except)) throw;
    block.reserve_host();
  }
}

bool Transfers::release_replicas(std::span<const TensorId> except) {
  bool released = false;
  for (const Payload& payload : payloads_) {
    Block* resident = payload.block.get();
    if (resident == nullptr || !residency_.entry(resident->id()).on_device ||
        !resident->has_host_copy())
      continue;
    if (std::find(except.begin(), except.end(), resident->id()) != except.end()) continue;
    const DiskCopy* stored = resident->disk_copy().get();
    if (stored != nullptr && stored->written()) {
      resident->drop_host_copy();
    } else {
      resident->prepare(true);
      residency_.mark_dirty(resident->id());
    }
    released = true;
  }
  return released;
}

void Transfers::start_iteration() {
  home_.stalls = accounts_.stalls();
  note_levels();
}

}  // namespace twinmem::detail
