#include <algorithm>

#include <ATen/core/Tensor.h>

#include <twinmem/runtime/detail/engine/pins.h>
#include <twinmem/runtime/detail/sharding/hooks.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {

Block* block_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  return storage ? Block::of(*storage.unsafeGetStorageImpl()) : nullptr;
}

void Pins::add(const at::Tensor& tensor, Access access) {
  if (ShardHooks* hooks = shard_hooks) {
    if (auto whole = hooks->gather(tensor, access)) gathered_.push_back(std::move(whole));
  }
  const Block* block = block_of(tensor);
  if (block == nullptr) return;
  Engine& engine = engine_of(*block);
  auto* pins = std::find_if(by_engine_.begin(), by_engine_.end(),
                            [&](const EnginePins& other) { return other.engine.get() == &engine; });
  if (pins == by_engine_.end()) {
    auto alive = engine.weak_from_this().lock();
    if (!alive) return;
    pins = &by_engine_.emplace_back(EnginePins{.engine = std::move(alive)});
  }
  // A pack's members follow each other, and must count once towards what has to fit.
  for (Request& request :
       std::span(pins->requests).last(std::min<std::size_t>(pins->requests.size(), 16))) {
    if (request.id != block->id()) continue;
    request.access = std::max(request.access, access);
    return;
  }
  pins->requests.push_back({block->id(), access});
}

bool Pins::fit() const {
  return std::all_of(by_engine_.begin(), by_engine_.end(),
                     [](const EnginePins& pins) { return pins.engine->fits(pins.requests); });
}

void Pins::acquire() {
  for (EnginePins& pins : by_engine_) {
    pins.engine->acquire(pins.requests);
    pins.held = true;
  }
}

void Pins::release() noexcept {
  if (by_engine_.empty()) return;
  const Lock lock;
  for (const EnginePins& pins : std::exchange(by_engine_, {})) {
    if (!pins.held) continue;
    for (const Request& request : pins.requests) pins.engine->unpin(request.id);
  }
}

}  // namespace twinmem::detail
