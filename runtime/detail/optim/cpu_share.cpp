#include <algorithm>

#include <twinmem/runtime/detail/optim/cpu_share.h>
#include <twinmem/runtime/detail/optim/executors.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem::detail {
namespace {

/// How far ahead of their use the CPU's weights start back to the device. Each such copy waits for
/// the CPU, and every later copy waits behind it, so it must not start too early.
constexpr std::int64_t kReloadAheadBytes = std::int64_t{192} << 20;

std::int64_t weight_bytes(const Slot& slot) {
  return static_cast<std::int64_t>(slot.values().nbytes());
}

}  // namespace

std::vector<Slot*> CpuShare::choose(Engine& engine, const std::vector<Slot*>& pending) {
  std::vector<Slot*> able;
  std::vector<std::int64_t> sizes;
  CpuWorkload workload;
  std::int64_t most_elements = 0;
  for (Slot* slot : pending) {
    if (!slot->rule()->runs_on_cpu()) continue;
    able.push_back(slot);
    sizes.push_back(slot->values().numel());
    if (sizes.back() >= most_elements) workload.rule = slot->rule().get();
    most_elements = std::max(most_elements, sizes.back());
    workload.elements += sizes.back();
    workload.weight_bytes += weight_bytes(*slot);
    if (!slot->has_state()) workload.missing_state_bytes += slot->state_bytes();
    workload.link_bytes +=
        link_bytes_saved(*slot->rule(), slot->values().scalar_type(), sizes.back());
  }
  effort_ = !fixed_ && workload.elements > 0 ? tuner_.begin_updates(engine, workload) : nullptr;
  engine.note_cpu_share(able.empty() ? 0 : share());
  std::vector<Slot*> chosen;
  for (const std::size_t index : choose_for_cpu(sizes, share(), !fixed_)) {
    chosen.push_back(able[index]);
  }
  return chosen;
}

void CpuShare::start(Engine& engine, const std::vector<Slot*>& chosen, const StepControl& control,
                     std::uint32_t seed) {
  if (chosen.empty()) return;
  try {
    decided_ = engine.copy_to_host(control.decided());
    for (Slot* slot : chosen) {
      update_on_cpu(*slot, *decided_, seed, effort_);
      to_reload_.push_back(slot);
      engine.postpone_prefetch(locate(slot->values()).id);
    }
  } catch (const HostMemoryError& error) {
    log(LogLevel::Info, "some updates stay on the device: ", error.what());
  }
}

void CpuShare::await(Engine& engine, const Slot& slot) {
  bool started = std::ranges::find(to_reload_, &slot) == to_reload_.end();
  while (!to_reload_.empty() &&
         (!started || reloading_bytes_ < weight_bytes(slot) + kReloadAheadBytes)) {
    const Slot& next = *to_reload_.front();
    to_reload_.pop_front();
    started = started || &next == &slot;
    reloading_bytes_ += weight_bytes(next);
    if (const Managed found = locate(next.values())) found.engine->reload(found.id);
  }
  reloading_bytes_ -= weight_bytes(slot);
  engine.wait(*slot.pending->on_cpu);
}

void CpuShare::finish_step(Engine* engine) {
  to_reload_.clear();
  reloading_bytes_ = 0;
  decided_.reset();
  tuner_.end_updates(engine);
}

void CpuShare::forget_engine(bool in_use) {
  to_reload_.clear();
  reloading_bytes_ = 0;
  if (!in_use) decided_.reset();
  tuner_ = {};
}

}  // namespace twinmem::detail
