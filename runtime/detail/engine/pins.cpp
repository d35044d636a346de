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
  auto* share = std::find_if(shares_.begin(), shares_.end(),
                             [&](const Share& other) { return other.engine.get() == &engine; });
  if (share == shares_.end()) {
    auto alive = engine.weak_from_this().lock();
    if (!alive) return;
    share = &shares_.emplace_back(Share{.engine = std::move(alive)});
  }
  // A chunk's members follow each other, and must count once towards what has to fit.
  for (Request& request :
       std::span(share->requests).last(std::min<std::size_t>(share->requests.size(), 16))) {
    if (request.id != block->id()) continue;
    request.access = std::max(request.access, access);
    return;
  }
  share->requests.push_back({block->id(), access});
}

bool Pins::fit() const {
  return std::all_of(shares_.begin(), shares_.end(),
                     [](const Share& share) { return share.engine->fits(share.requests); });
}

void Pins::acquire() {
  for (Share& share : shares_) {
    share.engine->acquire(share.requests);
    share.held = true;
  }
}

void Pins::release() noexcept {
  if (shares_.empty()) return;
  const Lock lock;
  for (const Share& share : std::exchange(shares_, {})) {
    if (!share.held) continue;
    for (const Request& request : share.requests) share.engine->unpin(request.id);
  }
}

}  // namespace twinmem::detail
