#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/runtime/manager.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/tracer/trace_file.h>

namespace twinmem {

using detail::Lock;

void Manager::end_iteration() {
  const Lock lock;
  engine_->end_iteration();
}

std::int64_t Manager::cpu_gpu_move_volume() const {
  const Lock lock;
  return engine_->statistics().current().move_volume;
}

std::optional<IterationStats> Manager::last_iteration() const {
  const Lock lock;
  const auto& history = engine_->statistics().history();
  return history.empty() ? std::nullopt : std::optional(history.back());
}

std::vector<IterationStats> Manager::history() const {
  const Lock lock;
  const auto& history = engine_->statistics().history();
  return {history.begin(), history.end()};
}

IterationStats Manager::totals() const {
  const Lock lock;
  return engine_->statistics().totals();
}

std::int64_t Manager::model_bytes(Place place) const {
  const Lock lock;
  const detail::Usage usage = engine_->usage();
  return place == Place::Device ? usage.device_bytes : usage.host_bytes;
}

std::string Manager::policy_name() const {
  const Lock lock;
  return engine_->policy().name();
}

bool Manager::warmup() const {
  const Lock lock;
  return engine_->warmup();
}

std::shared_ptr<const Trace> Manager::trace() const {
  const Lock lock;
  engine_->check_callable("trace");
  const std::shared_ptr<const Trace> followed = engine_->trace(true);
  if (!followed) return nullptr;
  auto trace = std::make_shared<Trace>(*followed);
  const PlacementLimits limits = engine_->limits();
  trace->limits = {.device_bytes = device().total_bytes(),
                   .memory_limit_bytes = limits.capacity_bytes,
                   .model_data_limit_bytes = limits.model_data_bytes,
                   .slack_bytes = limits.slack_bytes};
  return trace;
}

void Manager::save_trace(const std::filesystem::path& path) const {
  const std::shared_ptr<const Trace> followed = trace();
  if (!followed) {
    detail::fail<StateError>("there is no trace to save yet: no iteration has ended");
  }
  twinmem::save_trace(*followed, path);
}

void Manager::load_trace(const std::filesystem::path& path) {
  const Trace saved = twinmem::load_trace(path);
  const Lock lock;
  engine_->follow_saved_trace(saved, path.string());
}

MemoryStats Manager::memory_stats() const {
  const Lock lock;
  return engine_->memory_stats();
}

const Device& Manager::device() const {
  return engine_->device();
}

}  // namespace twinmem
