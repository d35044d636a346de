// The part of Engine that takes activations in and gives them back.
#include <algorithm>

#include <absl/cleanup/cleanup.h>

#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem::detail {
namespace {

/// A smaller activation stays on the device, unless it is more than the part of the capacity below.
constexpr std::int64_t kLeastPlacedBytes = std::int64_t{1} << 20;
constexpr std::int64_t kLeastPlacedDivisor = 4096;
/// Stands in until a copy has been timed: PCIe 4 x16.
constexpr double kUnmeasuredBytesPerSecond = 25e9;
/// What is left of the link's rate each way when both are busy.
constexpr double kDuplexShare = 0.65;

}  // namespace

bool Engine::start_placing_activations() {
  return places_activations_ = policy().places_activations();
}

bool Engine::can_place(const c10::Storage& storage) const {
  const c10::DataPtr& data = unchecked_data_ptr(storage);
  return storage.nbytes() > 0 && storage.resizable() && data.get() != nullptr &&
         backend().owns(data) && !locate(storage);
}

bool Engine::worth_placing(std::int64_t bytes, const std::string& name) const {
  // One that was placed before is placed at any size, so that a short batch keeps to the trace.
  return bytes >= std::min(kLeastPlacedBytes, state_.capacity_bytes() / kLeastPlacedDivisor) ||
         ids_by_name_.contains(name);
}

void Engine::take_activation(const c10::Storage& storage, const NewActivation& activation) {
  // The program may have resized it, or given it to a weight, since it was saved.
  if (!can_place(storage)) return;
  const auto bytes = static_cast<std::int64_t>(storage.nbytes());
  const TensorId id = vacant_id(activation.name, TensorKind::Activation);
  residency_.set_saves_seconds(id, activation.saves_seconds);
  auto block = transfers_.new_block(id, bytes);
  block->expect_varying_sizes();
  block->take_device_memory(block->bind(storage, 0));
  if (!activation.is_use || adjusting()) {
    admit(std::move(block));
    return;
  }
  try {
    admit_pinned(std::move(block));
    unpin(id);
  } catch (const OutOfMemoryError& error) {
    log(LogLevel::Debug, activation.name, " stays on the device: ", error.what());
  } catch (const HostMemoryError& error) {
    log(LogLevel::Debug, activation.name, " stays on the device: ", error.what());
  }
}

void Engine::give_back(const c10::Storage& storage) {
  await_turn();
  const Managed found = locate(storage);
  if (found.engine != this || !found.entry().activation()) return;
  const Request request{found.id, Access::Read};
  const Change change(*this);
  acquire({&request, 1});
  const absl::Cleanup unpinned = [&] { unpin(request.id); };
  const std::int64_t bytes = entry(request.id).bytes;
  transfers_.block(request.id)->give_memory_to(storage);
  transfers_.remove(request.id);
  given_back_bytes_ = bytes;
}

double Engine::link_bytes_per_second() const {
  const double measured = state_.streams().bytes_per_second(Stream::ToDevice);
  return kDuplexShare * (measured > 0 ? measured : kUnmeasuredBytesPerSecond);
}

std::int64_t Engine::drop_cheap_results(std::int64_t bytes) {
  if (residency_.kept_bytes() == 0) return 0;
  const double rate = link_bytes_per_second();
  std::vector<std::pair<double, TensorId>> cheap;
  for (TensorId id = 0; id < residency_.id_count(); ++id) {
    if (!entry(id).kept_result || !entry(id).evictable() || !entry(id).dirty) continue;
    const double worth = residency_.saves_seconds(id) * rate / static_cast<double>(entry(id).bytes);
    if (worth < 1) cheap.emplace_back(worth, id);
  }
  std::ranges::sort(cheap);
  std::int64_t freed = 0;
  for (auto next = cheap.begin(); next != cheap.end() && freed < bytes; ++next) {
    freed += entry(next->second).bytes;
    transfers_.discard(next->second);
  }
  return freed;
}

void Engine::expect_growth(std::int64_t bytes) {
  most_model_bytes_ = std::max(most_model_bytes_, residency_.model_data().bytes() + bytes);
}

KeepingRoom Engine::keeping_room() const {
  const PlacementLimits now = limits();
  const std::int64_t model_bytes = std::max(most_model_bytes_, residency_.model_data().bytes());
  return {.spare_device_bytes = now.capacity_bytes - now.slack_bytes - most_other_bytes_ -
                                std::min(model_bytes, now.model_data_bytes),
          .link_bytes_per_second = link_bytes_per_second()};
}

bool Engine::crowded() const {
  const Conditions now = conditions();
  const std::int64_t wanted =
      std::min(residency_.model_data().bytes(), now.limits.model_data_bytes) +
      residency_.activations().bytes() - residency_.kept_bytes() + now.non_model_bytes;
  return wanted > (now.limits.capacity_bytes - now.limits.slack_bytes) / 4 * 3;
}

}  // namespace twinmem::detail
