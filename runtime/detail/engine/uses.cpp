// The part of Engine that takes uses, and carries the planner's decisions out.
#include <algorithm>

#include <absl/cleanup/cleanup.h>

#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/runtime/detail/torch/profiler_range.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem::detail {

void Engine::acquire(std::span<const Request> requests) {
  check_callable("an operation on a managed tensor");
  const auto ready = [&](const Request& request) {
    return entry(request.id).pins > 0 && entry(request.id).on_device;
  };
  if (const auto loose = std::ranges::find_if_not(requests, ready); loose != requests.end()) {
    refuse_capture(name(loose->id));
  }
  clients_.each([&](EngineClient& client) { client.before_use(*this, requests); });
  const bool all_ready = std::ranges::all_of(requests, ready);
  if (!all_ready && !fits(requests)) release_spare_pins();
  for (const Request& request : requests) residency_.pin(request.id, request.access);
  try {
    if (all_ready) {
      for (const Request& request : requests) prepare(request.id, request.access != Access::Read);
    } else {
      for (const Request& request : requests) unprepared_.push_back(request.id);
      adjust();
    }
  } catch (...) {
    for (const Request& request : requests) unpin(request.id);
    throw;
  }
}

void Engine::announce(Request request) {
  await_turn();
  clients_.each([&](EngineClient& client) { client.before_use(*this, {&request, 1}); });
}

void Engine::refuse_capture(const std::string& what) const {
  if (!backend().capturing()) return;
  fail<StateError>("a CUDA graph cannot capture ", what, ", whose address changes when it moves. ",
                   "Run without graphs, or close the runtime first");
}

void Engine::pin(Request request) {
  await_turn();
  residency_.pin(request.id, request.access);
  unprepared_.push_back(request.id);
}

void Engine::unpin(TensorId id) {
  Lock::check_held();
  residency_.unpin(id);
}

void Engine::prepare(TensorId id, bool write) {
  transfers_.block(id)->prepare(write);
}

void Engine::mark_written(TensorId id) {
  Lock::check_held();
  residency_.mark_written(id);
}

void Engine::note_raw_write(TensorId id) {
  await_turn();
  if (!entry(id).on_device || entry(id).dirty) return;
  prepare(id, true);
  residency_.mark_dirty(id);
}

void Engine::move(TensorId id, Place place) {
  await_turn();
  if (residency_.entry(id).on_device == (place == Place::Device)) return;
  const Change change(*this);
  if (place == Place::Host) {
    transfers_.evict({&id, 1});
    return;
  }
  make_room(residency_.entry(id).bytes, false, residency_.name(id));
  transfers_.fetch(id);
}

void Engine::evict_all() {
  for (TensorId id = 0; id < residency_.id_count(); ++id) {
    if (entry(id).evictable()) move(id, Place::Host);
  }
}

void Engine::write_back(TensorId id) {
  await_turn();
  const Change change(*this);
  transfers_.replicate({&id, 1});
}

void Engine::fetch_demanded(TensorId id) {
  try {
    transfers_.fetch(id);
  } catch (const OutOfMemoryError& error) {
    fail<OutOfMemoryError>("cannot bring ", residency_.name(id), " (",
                           format_bytes(residency_.entry(id).bytes),
                           ") to the device, which holds ", format_bytes(residency_.device_bytes()),
                           " of model data: ", error.what());
  }
}

void Engine::prefetch(const std::vector<TensorId>& ids) {
  prefetching_ = true;
  const absl::Cleanup done = [this] { prefetching_ = false; };
  const std::vector<TensorId> late = std::exchange(late_prefetches_, {});
  bool memory_short = false;
  const auto attempt = [&](TensorId id) {
    try {
      if (!memory_short && !transfers_.postponed(id) &&
          (!has_disk() || transfers_.disk()->ready(id))) {
        transfers_.fetch(id);
        return;
      }
    } catch (const OutOfMemoryError& error) {
      log(LogLevel::Debug, "a prefetch was put off: ", error.what());
      memory_short = true;
    }
    late_prefetches_.push_back(id);
  };
  for (const TensorId id : ids) {
    if (entry(id).present) attempt(id);
  }
  for (const TensorId id : late) {
    const Block* block = transfers_.block(id);
    if (block == nullptr || block->on_device()) continue;
    if (std::find(ids.begin(), ids.end(), id) != ids.end()) continue;
    if (transfers_.postponed(id) || block->bytes() <= free_bytes(entry(id).activation())) {
      attempt(id);
    }
  }
}

/// A plan may swap many tensors at once, and the host must then hold both those that leave and
/// those that are yet to come. This evicts only what each fetch needs, just before that fetch.
void Engine::swap_sparingly(const Decision& decision) {
  auto victim = decision.evict.begin();
  const auto make_room_for = [&](std::int64_t bytes, bool activation) {
    for (; victim != decision.evict.end() && bytes > free_bytes(activation); ++victim) {
      transfers_.evict({&*victim, 1});
    }
  };
  for (const TensorId id : decision.demand) {
    if (!entry(id).demanded()) continue;
    make_room_for(entry(id).bytes, entry(id).activation());
    fetch_demanded(id);
  }
  arriving_bytes_ = 0;
  make_room_for(0, false);
}

void Engine::carry_out(const Decision& decision) {
  try {
    transfers_.evict(decision.evict);
  } catch (const HostMemoryError& error) {
    // A loop that owns its tensors counts on the layout that its policy asks for.
    if (payloads_ == Payloads::Explicit && warmup()) throw;
    log(LogLevel::Debug, "a plan was put off: ", error.what());
    swap_sparingly(decision);
    return;
  }
  for (const TensorId id : decision.demand) {
    if (residency_.entry(id).demanded()) fetch_demanded(id);
  }
  arriving_bytes_ = 0;
  // Copies ahead of need are only an attempt to save time, so a lack of memory just ends them.
  try {
    for (const TensorId id : decision.write_back) {
      const auto& entry = residency_.entry(id);
      if (!entry.evictable() || !entry.dirty || exposed(id)) continue;
      if (!has_disk() || transfers_.disk()->reserve_spare_room(id)) transfers_.write_back(id);
    }
  } catch (const HostMemoryError& error) {
    log(LogLevel::Debug, "a write-back was put off: ", error.what());
  }
  prefetch(decision.prefetch);
}

void Engine::adjust() {
  const ProfilerRange range("twinmem::adjust");
  await_turn();
  const Change change(*this);
  const Decision& decision = planner_.decide(conditions());
  const Foresight::NewPeriod new_period = residency_.foresight().record_adjustment();
  if (new_period.pass) pass_timer_.stop();
  if (new_period.iteration) timer_.stop();
  if (new_period.iteration || new_period.pass) {
    collector_.end_period(residency_.model_data().host_bytes, true);
    given_back_bytes_ = 0;
  }
  carry_out(decision);
  if (has_disk()) transfers_.disk()->after_adjustment();
  // The waits come last, so that the prefetches above do not queue behind them.
  for (const TensorId id : unprepared_) {
    const auto& entry = residency_.entry(id);
    if (entry.pins > 0 && entry.on_device) transfers_.block(id)->prepare(entry.writing);
  }
  unprepared_.clear();
  if (new_period.iteration) timer_.start();
  if (new_period.pass) pass_timer_.start();
}

bool Engine::fits(std::span<const Request> requests) const {
  std::int64_t bytes = residency_.model_data().needed_bytes();
  std::int64_t activation_bytes = 0;
  bool missing = false;
  for (const Request& request : requests) {
    const auto& entry = residency_.entry(request.id);
    if (entry.pins == 0) (entry.activation() ? activation_bytes : bytes) += entry.bytes;
    missing = missing || !entry.on_device;
  }
  return !missing || bytes + activation_bytes <=
                         conditions().with_activations(activation_bytes).hard_limit_bytes();
}

std::int64_t Engine::pinnable_bytes() const {
  return conditions().hard_limit_bytes() - residency_.device_bytes() + residency_.held_bytes();
}

void Engine::release_spare_pins() {
  clients_.each([](EngineClient& client) { client.release_spare_pins(); });
}

bool Engine::written_unannounced(TensorId id) const {
  bool written = false;
  clients_.each([&](EngineClient& client) { written = client.written_unannounced(id) || written; });
  return written;
}

std::int64_t Engine::reclaim(std::int64_t bytes) {
  if (planner_.asking() || prefetching_ || change_interrupted()) return 0;
  const Change change(*this);
  const absl::Cleanup done = [this, outer = std::exchange(reclaiming_, true)] {
    reclaiming_ = outer;
  };
  const std::int64_t before = backend().allocated_bytes();
  try {
    if (residency_.held_bytes() == 0 && !turn_.kept_by_other()) release_spare_pins();
    bytes -= drop_cheap_results(bytes);
    transfers_.evict(planner_.relieve(bytes, conditions()));
  } catch (const OutOfMemoryError& refusal) {
    log(LogLevel::Debug, refusal.what());
  }
  return before - backend().allocated_bytes();
}

}  // namespace twinmem::detail
