#include <algorithm>

#include <ATen/core/Tensor.h>

#include <twinmem/runtime/detail/engine/pins.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {

void Pins::add(const at::Tensor& tensor, Access access) {
  Managed found = locate(tensor);
  // The thread that had the turn may have put the tensor into a pack, or closed the engine.
  while (found && found.engine->await_turn()) found = locate(tensor);
  if (!found) return Block::revive(storage_of(tensor));
  Engine& engine = *found.engine;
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
    if (request.id != found.id) continue;
    request.access = std::max(request.access, access);
    return;
  }
  pins->requests.push_back({found.id, access});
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

bool Pins::can_run_in_place() const {
  return std::ranges::all_of(
      by_engine_, [](const EnginePins& pins) { return pins.engine->backend().addresses_host(); });
}

void Pins::run_in_place(absl::FunctionRef<void()> work) {
  keep_still(0, work);
}

void Pins::keep_still(std::size_t first_engine, absl::FunctionRef<void()> work) {
  if (first_engine == by_engine_.size()) return work();
  const Lock lock;
  const EnginePins& pins = by_engine_[first_engine];
  for (const Request& request : pins.requests) pins.engine->announce({request.id, Access::Read});
  pins.engine->read_in_place(pins.requests, [&] { keep_still(first_engine + 1, work); });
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
