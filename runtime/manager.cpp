#include <twinmem/runtime/detail/engine.h>
#include <twinmem/runtime/manager.h>
#include <twinmem/stateful_tensor/detail/lock.h>

namespace twinmem {

using detail::Lock;

void Manager::end_iteration() {
  const Lock lock;
  engine_->end_iteration();
}

std::int64_t Manager::cpu_gpu_move_volume() const {
  const Lock lock;
  return engine_->accounts().current().move_volume;
}

std::optional<IterationStats> Manager::last_iteration() const {
  const Lock lock;
  const auto& history = engine_->accounts().history();
  return history.empty() ? std::nullopt : std::optional(history.back());
}

std::vector<IterationStats> Manager::history() const {
  const Lock lock;
  const auto& history = engine_->accounts().history();
  return {history.begin(), history.end()};
}

IterationStats Manager::totals() const {
  const Lock lock;
  return engine_->accounts().totals();
}

std::int64_t Manager::model_bytes(Place place) const {
  const Lock lock;
  const detail::Residency& residency = engine_->residency();
  return place == Place::Device ? residency.device_bytes() : residency.host_bytes();
}

bool Manager::warmup() const {
  const Lock lock;
  return !engine_->residency().list().trace();
}

std::shared_ptr<const Trace> Manager::trace() const {
  const Lock lock;
  engine_->check_callable("trace");
  return engine_->trace(true);
}

MemoryStats Manager::memory_stats() const {
  const Lock lock;
  return engine_->memory_stats();
}

const Device& Manager::device() const {
  return engine_->device();
}

}  // namespace twinmem
