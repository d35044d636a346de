#include <algorithm>

#include <twinmem/runtime/detail/engine/transfers.h>
#include <twinmem/runtime/detail/torch/profiler_range.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem::detail {

void Transfers::install(std::unique_ptr<Block> block, Place place) {
  const TensorId id = block->id();
  remove(id);
  if (id >= std::ssize(blocks_)) blocks_.resize(id + 1);
  residency_.set_payload(id, block->bytes(), place);
  blocks_[id] = std::move(block);
  note_levels();
}

void Transfers::remove(TensorId id) {
  if (block(id) == nullptr) return;
  blocks_[id].reset();
  residency_.clear_payload(id);
}

void Transfers::fetch(TensorId id) {
  const ProfilerRange range("twinmem::fetch");
  Block& moving = *blocks_[id];
  // A tensor that is born on the device only had to wait for room.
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
  if (moving.exposed) {
    moving.prepare(true);
    residency_.mark_dirty(id);
  }
}

void Transfers::write_back(TensorId id) {
  const ProfilerRange range("twinmem::write_back");
  Block& moving = *blocks_[id];
  if (log_enabled(LogLevel::Debug)) log(LogLevel::Debug, "write back ", residency_.name(id));
  moving.write_back();
  accounts_.count_move(Place::Host, residency_.entry(id).kind, moving.bytes());
  residency_.written_back(id);
  note_levels();
}

void Transfers::replicate(std::span<const TensorId> ids) {
  for (const TensorId id : ids) {
    if (blocks_[id]->exposed || (written_unannounced && written_unannounced(id))) {
      residency_.mark_dirty(id);
    }
    if (residency_.entry(id).dirty) reserve_host(*blocks_[id], ids);
  }
  for (const TensorId id : ids) {
    if (residency_.entry(id).dirty) write_back(id);
  }
}

void Transfers::evict(std::span<const TensorId> ids) {
  replicate(ids);
  for (const TensorId id : ids) {
    if (log_enabled(LogLevel::Debug)) log(LogLevel::Debug, "evict ", residency_.name(id));
    blocks_[id]->drop();
    residency_.moved(id, Place::Host);
    accounts_.count_eviction();
  }
}

void Transfers::reserve_host(Block& block, std::span<const TensorId> except) {
  try {
    block.reserve_host();
  } catch (const HostMemoryError&) {
    if (!release_replicas(except)) throw;
    block.reserve_host();
  }
}

bool Transfers::release_replicas(std::span<const TensorId> except) {
  bool released = false;
  for (const auto& resident : blocks_) {
    if (!resident || !residency_.entry(resident->id()).on_device || !resident->has_host_copy())
      continue;
    if (std::find(except.begin(), except.end(), resident->id()) != except.end()) continue;
    resident->prepare(true);
    residency_.mark_dirty(resident->id());
    released = true;
  }
  return released;
}

void Transfers::start_iteration() {
  home_.stalls = accounts_.stalls();
  note_levels();
}

}  // namespace twinmem::detail
