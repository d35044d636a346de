#include <twinmem/runtime/detail/manual/tensor_registry.h>
#include <twinmem/runtime/stateful_tensor_manager.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem {

using detail::Lock;

StatefulTensorManager::StatefulTensorManager(const Device& device, const PolicyChoice& policy,
                                             const Limits& limits)
    : Manager(detail::Engine::create(device, policy.get(), limits)),
      registry_(std::make_unique<detail::TensorRegistry>(engine_)) {}

StatefulTensorManager::~StatefulTensorManager() {
  detail::TensorRegistry* registry = registry_.release();
  if (!detail::in_forked_child()) Lock::run_when_idle([registry] { delete registry; });
}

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
