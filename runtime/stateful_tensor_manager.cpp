#include <twinmem/runtime/detail/manual/tensor_registry.h>
#include <twinmem/runtime/stateful_tensor_manager.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem {

using detail::Lock;

StatefulTensorManager::StatefulTensorManager(const Device& device, const PolicyChoice& policy,
                                             const Limits& limits)
    : Manager(
          detail::Engine::create(device, policy.get(), limits, detail::Engine::Payloads::Explicit)),
      registry_(new detail::TensorRegistry(engine_), detail::DeleteWhenIdle()) {
  const Lock lock;
  engine_->add_client(registry_);
}

StatefulTensorManager::~StatefulTensorManager() = default;

TensorId StatefulTensorManager::register_tensor(const std::shared_ptr<StatefulTensor>& tensor) {
  const Lock lock;
  return registry_->add(tensor);
}

void StatefulTensorManager::unregister_tensor(const std::shared_ptr<StatefulTensor>& tensor) {
  const Lock lock;
  registry_->remove(tensor);
}

void StatefulTensorManager::adjust_layout() {
  const Lock lock;
  engine_->check_callable("adjust_layout");
  engine_->adjust();
}

Ledger StatefulTensorManager::ledger() const {
  const Lock lock;
  return registry_->ledger();
}

}  // namespace twinmem
