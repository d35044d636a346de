// The part of Engine that makes and ends payloads.
#include <algorithm>
#include <cstring>

#include <absl/cleanup/cleanup.h>

#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {

TensorId Engine::add_tensor(const std::string& name, TensorKind kind) {
  await_turn();
  return residency_.add(name, kind);
}

/// An id of this name and kind that has no payload, new if need be. A gradient is a new storage in
/// each iteration, but must keep its id for the trace to hold.
TensorId Engine::vacant_id(const std::string& name, TensorKind kind) {
  await_turn();
  auto& ids = ids_by_name_[name];
  for (const TensorId id : ids) {
    if (!residency_.entry(id).present && residency_.entry(id).kind == kind) return id;
  }
  return ids.emplace_back(residency_.add(name, kind));
}

/// Evicts until `bytes` more fit the hard limits. If they are `allocated` already, the allocator
/// has found room for them, and only model_data_limit is left to keep.
void Engine::make_room(std::int64_t bytes, bool allocated, const std::string& what) {
  const Conditions now = conditions();
  const std::int64_t limit = allocated ? model_data_limit_bytes_ : now.hard_limit_bytes();
  const Residency::Totals& model = residency_.model_data();
  const std::int64_t excess = model.device_bytes + bytes - limit;
  const std::int64_t with_activations =
      allocated
          ? 0
          : residency_.device_bytes() + bytes - now.with_activations(kNever).hard_limit_bytes();
  if (excess <= 0 && with_activations <= 0) return;
  if (excess > model.held_bytes) {
    const std::int64_t pinned = model.device_bytes - model.held_bytes;
    fail<OutOfMemoryError>("there is no room on the device for ", what, " (", format_bytes(bytes),
                           "): model data may take ",
                           format_bytes(std::max<std::int64_t>(limit, 0)), ", and ",
                           format_bytes(pinned), " of that is pinned. Raise the limit to at least ",
                           pinned + bytes, " bytes of model data");
  }
  transfers_.evict(planner_.relieve(with_activations, now, excess));
}

void Engine::admit(std::unique_ptr<Block> block, bool exposed) {
  const Change change(*this);
  const TensorId id = block->id();
  const Place place = block->on_device() ? Place::Device : Place::Host;
  if (place == Place::Device && !entry(id).activation()) {
    const auto& old = residency_.entry(id);
    const bool replaces_pinned = old.on_device && old.pins > 0;
    make_room(block->bytes() - (replaces_pinned ? old.bytes : 0), true, residency_.name(id));
  }
  transfers_.install(std::move(block), place, exposed);
}

/// The block enters the books as evicted, and a use that creates it brings it in without a copy.
void Engine::admit_pinned(std::unique_ptr<Block> block) {
  const Change change(*this);
  const Request request{block->id(), Access::Create};
  arriving_bytes_ = block->on_device() ? block->bytes() : 0;
  const absl::Cleanup arrived = [this] { arriving_bytes_ = 0; };
  transfers_.install(std::move(block), Place::Host);
  try {
    acquire({&request, 1});
  } catch (...) {
    transfers_.remove(request.id);
    throw;
  }
}

void Engine::take_storage(const c10::Storage& storage, const std::string& name, TensorKind kind,
                          bool is_new) {
  const auto bytes = static_cast<std::int64_t>(storage.nbytes());
  if (!backend().owns(storage.data_ptr())) {
    // It was made outside the emulated device's scope. A GPU would have made it in its own memory.
    const c10::Storage own = device_storage(backend(), bytes);
    bytes_of(own).copy_(bytes_of(storage));
    storage.set_data_ptr_noswap(own.set_data_ptr({}));
  }
  const TensorId id = vacant_id(name, kind);
  auto block = transfers_.new_block(id, bytes);
  block->take_device_memory(block->bind(storage, 0));
  if (is_new) {
    admit_pinned(std::move(block));
    unpin(id);
  } else {
    admit(std::move(block), holder_count(storage) > 1);
  }
}

c10::Storage Engine::make_copy(const std::string& name, TensorKind kind, const at::Tensor& values) {
  const std::int64_t bytes = values.numel();
  auto block = transfers_.new_block(vacant_id(name, kind), bytes);
  if (values.is_meta() && has_disk()) {
    // It gets memory with its values, which may stay in a file. Until then nothing can spill.
    c10::Storage storage = block->make_storage(0, bytes);
    admit(std::move(block));
    return storage;
  }
  // A model that is on the GPU already may take more than the cap allows.
  const bool crowded =
      backend().allocated_bytes() + bytes > limits().capacity_bytes - limits().slack_bytes;
  const bool device_has_room = bytes <= limits().room_beside(0) - usage().device_bytes;
  const bool prefers_host = !values.is_cuda() || crowded;
  if (prefers_host && has_disk()) {
    if (HostArena::Lease lease = transfers_.arena().try_allocate(bytes)) {
      block->take_host_buffer(std::move(lease));
    } else if (!device_has_room) {
      transfers_.reserve_host(*block);
    }
  } else if (prefers_host) {
    try {
      block->reserve_host();
    } catch (const HostMemoryError&) {
      if (!device_has_room) throw;
    }
  }
  c10::Storage target;
  try {
    if (!block->has_host_copy()) target = device_storage(backend(), bytes);
  } catch (const OutOfMemoryError&) {
    has_disk() ? transfers_.reserve_host(*block) : block->reserve_host();
  }
  if (block->has_host_copy()) target = block->host_storage();
  if (!values.is_meta()) bytes_of(target).copy_(values);
  if (block->has_host_copy() && values.is_cuda()) accounts_.count_move(Place::Host, kind, bytes);
  if (!block->has_host_copy()) {
    block->take_device_memory(target.set_data_ptr({}));
    if (values.is_cpu()) accounts_.count_move(Place::Device, kind, bytes);
  }
  c10::Storage storage = block->make_storage(0, bytes);
  admit(std::move(block));
  return storage;
}

c10::Storage Engine::make_zeros(const std::string& name, TensorKind kind, std::int64_t bytes,
                                Place place) {
  auto block = transfers_.new_block(vacant_id(name, kind), bytes);
  const Change change(*this);
  if (place == Place::Device) {
    make_room(bytes, false, name);
    const c10::Storage zeros = device_storage(backend(), bytes);
    bytes_of(zeros).zero_();
    block->take_device_memory(zeros.set_data_ptr({}));
  } else {
    transfers_.reserve_host(*block);
    std::memset(block->host_data(), 0, bytes);
  }
  c10::Storage storage = block->make_storage(0, bytes);
  admit(std::move(block));
  return storage;
}

TensorId Engine::make_pinned(const std::string& name, TensorKind kind, std::int64_t bytes) {
  const TensorId id = vacant_id(name, kind);
  admit_pinned(transfers_.new_block(id, bytes));
  return id;
}

void Engine::borrow(TensorId id, const at::Tensor& values) {
  await_turn();
  auto block = transfers_.new_block(id, static_cast<std::int64_t>(values.nbytes()));
  c10::DataPtr borrowed = data_kept_by(values.storage(), values.data_ptr(), values.device());
  if (backend().owns(borrowed)) {
    block->take_device_memory(std::move(borrowed));
  } else {
    block->borrow_host_memory(std::move(borrowed));
  }
  admit(std::move(block));
  // A tensor that is in use gets its new payload at the next adjustment.
  if (entry(id).pins > 0) unprepared_.push_back(id);
}

c10::Storage Engine::make_storage(TensorId id) {
  return transfers_.block(id)->make_storage(0, entry(id).bytes);
}

void Engine::bind_storage(TensorId id, const c10::Storage& storage, std::int64_t offset_bytes) {
  transfers_.block(id)->bind(storage, offset_bytes);
}

absl::InlinedVector<StorageKey, 1> Engine::storages(TensorId id) const {
  const Block* block = transfers_.block(id);
  return block != nullptr ? block->storages() : absl::InlinedVector<StorageKey, 1>();
}

void Engine::remove(TensorId id) {
  await_turn();
  const Change change(*this);
  transfers_.remove(id);
}

void Engine::discard(TensorId id) {
  await_turn();
  const Change change(*this);
  transfers_.discard(id);
}

void Engine::block_emptied(Block& block) {
  if (payloads_ == Payloads::Explicit) return;
  // A deleter must not wait for the turn: it may run on a thread that the keeper waits for.
  if (turn_.kept()) {
    emptied_.push_back(block.id());
  } else {
    remove(block.id());
  }
}

void Engine::add_fixed_bytes(std::int64_t bytes) {
  await_turn();
  const Change change(*this);
  make_room(bytes, true, "the buffers");
  residency_.add_fixed_bytes(bytes);
  transfers_.note_levels();
}

std::shared_ptr<void> Engine::overdraw_host() {
  return transfers_.arena().overdraw();
}

void Engine::trim_host() {
  transfers_.arena().trim();
}

}  // namespace twinmem::detail
