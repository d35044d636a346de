#include <algorithm>

#include <twinmem/runtime/detail/model/open_runtimes.h>
#include <twinmem/runtime/detail/model/units.h>
#include <twinmem/runtime/detail/torch/autograd.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {
namespace {

/// A custom kernel writes through a raw pointer, and tells of it at most by the version counter.
void keep_raw_writes(const Units::Call& call) {
  for (std::size_t i = 0; i < call.tensors.size(); ++i) {
    if (version_of(call.tensors[i]) == call.versions[i]) continue;
    note_write(call.tensors[i]);
    if (const Managed found = locate(call.tensors[i])) found.engine->note_raw_write(found.id);
  }
}

}  // namespace

std::shared_ptr<Pins> Units::pin(const std::vector<at::Tensor>& tensors) {
  struct Held {
    std::vector<std::shared_ptr<void>> wholes;
    Pins pins;
  };
  const auto held = std::make_shared<Held>();
  // Sharded weights stay gathered even if they cannot be pinned. See Note [Rounds between ranks].
  for (const at::Tensor& tensor : tensors) {
    if (const auto gatherer = gatherer_of(tensor)) {
      held->wholes.push_back(gatherer->gather(tensor, Access::Read));
    }
  }
  std::shared_ptr<Pins> pins(held, &held->pins);
  const auto unpinned = [&] {
    pins->release();
    return held->wholes.empty() ? nullptr : pins;
  };
  add_uses(*pins, tensors, Access::Read);
  if (pins->empty() || !pins->fit()) return unpinned();
  try {
    pins->acquire();
  } catch (const OutOfMemoryError&) {
    return unpinned();
  }
  std::erase_if(spare_pins_, [](const auto& other) { return other.expired(); });
  spare_pins_.push_back(pins);
  return pins;
}

void Units::before_use(Engine& engine, std::span<const Request> /*requests*/) {
  if (!saw_backward_ || running_backward_id() >= 0) return;
  if (!std::ranges::all_of(passes_, &std::weak_ptr<Pass>::expired)) return;
  saw_backward_ = false;
  engine.end_backward();
}

void Units::release_spare_pins() {
  for (const auto& spare : std::exchange(spare_pins_, {})) {
    if (const auto pins = spare.lock()) pins->release();
  }
}

std::shared_ptr<Units::Pass> Units::advance_pass() {
  const int id = running_backward_id();
  if (id < 0) return nullptr;
  std::erase_if(passes_, [](const auto& other) { return other.expired(); });
  for (const auto& known : passes_) {
    auto pass = known.lock();
    if (!pass || pass->id != id) continue;
    // Backward runs nodes from the newest to the oldest, so a unit is done once it is past its
    // first.
    std::erase_if(pass->inside, [node = running_node_number()](const auto& unit) {
      return unit.first->first_node > node;
    });
    return pass;
  }
  // After a failure, autograd's thread drops it while the caller already goes on. Its pins must be
  // within reach of `release_spare_pins` until that thread has the Lock.
  std::shared_ptr<Pass> pass(new Pass{.id = id, .device_scope = device_.scope()}, DeleteWhenIdle());
  keep_until_backward_ends(pass);
  passes_.push_back(pass);
  saw_backward_ = true;
  return pass;
}

Units::Call Units::enter(std::vector<at::Tensor> tensors) {
  if (!advance_pass()) saw_backward_ = false;
  auto pins = pin(tensors);
  std::vector<std::uint32_t> versions(tensors.size());
  std::transform(tensors.begin(), tensors.end(), versions.begin(), &version_of);
  return {std::move(tensors), std::move(pins),     device_.scope(),
          next_node_number(), std::move(versions), presence_};
}

void Units::leave(Call call, const std::vector<at::Tensor>& outputs, bool pin_backward) {
  keep_raw_writes(call);
  call.pins.reset();
  call.presence.reset();
  call.activation_scope.reset();
  call.device_scope.reset();
  if (!pin_backward) call.tensors.clear();
  const auto finished = std::make_shared<const Call>(std::move(call));
  for (const at::Tensor& output : outputs) {
    before_backward_of(output, finished->first_node, [units = weak_from_this(), finished] {
      const Lock lock;
      if (const auto alive = units.lock()) alive->enter_backward(finished);
    });
  }
}

void Units::enter_backward(const std::shared_ptr<const Call>& call) {
  const auto pass = advance_pass();
  if (!pass) return;
  auto& inside = pass->inside;
  if (std::none_of(inside.begin(), inside.end(),
                   [&](const auto& unit) { return unit.first == call; })) {
    inside.emplace_back(call, pin(call->tensors));
  }
}

}  // namespace twinmem::detail
