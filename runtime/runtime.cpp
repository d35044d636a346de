#include <twinmem/runtime/detail/runtime_core.h>
#include <twinmem/runtime/runtime.h>
#include <twinmem/stateful_tensor/detail/lock.h>
#include <twinmem/stateful_tensor/detail/log.h>

namespace twinmem {

Runtime::Runtime(const ModelTensors& model, const ManageOptions& options)
    : Manager(detail::Engine::create(
          options.device, options.policy.get(),
          {options.memory_limit, options.model_data_limit, options.host_limit})),
      core_(std::make_shared<detail::RuntimeCore>(engine_)) {
  core_->take_model(model);
}

Runtime::~Runtime() {
  if (detail::in_forked_child()) return;
  try {
    close();
  } catch (const std::exception& error) {
    detail::log(detail::LogLevel::Warning, "could not close a runtime: ", error.what());
    core_->abandon();
  }
}

std::shared_ptr<void> Runtime::begin_step() {
  return core_->begin_step(true);
}

void Runtime::end_iteration() {
  core_->end_iteration();
}

std::shared_ptr<void> Runtime::use(const std::vector<at::Tensor>& tensors, bool write) {
  return core_->use(tensors, write);
}

void Runtime::close() {
  core_->close();
}

bool Runtime::closed() const {
  return core_->closed();
}

}  // namespace twinmem
