#include <twinmem/runtime/detail/checkpoint/reader.h>
#include <twinmem/runtime/detail/checkpoint/training.h>
#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/runtime/runtime.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem {
namespace {

std::vector<ShardedState> unsharded(const std::vector<NamedTensor>& state) {
  std::vector<ShardedState> whole;
  whole.reserve(state.size());
  for (const auto& [name, tensor] : state) whole.push_back({name, tensor, {}});
  return whole;
}

void check_has_values(const ModelTensors& model) {
  for (const auto* list : {&model.weights, &model.buffers}) {
    for (const auto& [name, tensor] : *list) {
      if (!tensor.defined() || !tensor.is_meta()) continue;
      detail::fail<InvalidArgumentError>(name, " is on the meta device, so it has no values. ",
                                         "Name files that hold them in the option `weights`");
    }
  }
}

}  // namespace

Runtime::Runtime(const ModelTensors& model, const ManageOptions& options)
    : Manager(detail::Engine::create(
          options.device, options.policy.get(),
          {options.memory_limit, options.model_data_limit, options.host_limit},
          detail::Engine::Payloads::FollowStorages)),
      core_(detail::RuntimeCore::create(engine_, options.activations)),
      model_(model) {
  if (!options.weights) {
    check_has_values(model);
    core_->take_model(model);
    return;
  }
  detail::CheckpointReader reader(*options.weights);
  const auto pieces = detail::model_pieces(model);
  reader.check(pieces, true);
  reader.check_index();
  core_->take_model(model);
  try {
    reader.read(pieces);
  } catch (const std::exception&) {
    core_->close();
    throw;
  }
  core_->mark_filled();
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

std::shared_ptr<void> Runtime::place_activations() {
  return core_->place_activations();
}

std::shared_ptr<void> Runtime::use(const std::vector<at::Tensor>& tensors, bool write) {
  return core_->use(tensors, write);
}

void Runtime::save(const std::filesystem::path& folder, const std::vector<NamedTensor>& state) {
  detail::save_training(*core_, nullptr, folder, {model_, {}, unsharded(state)});
}

void Runtime::save(const std::filesystem::path& folder, const optim::Optimizers& optimizers,
                   const std::vector<NamedTensor>& state) {
  detail::save_training(*core_, nullptr, folder, {model_, optimizers.list(), unsharded(state)});
}

void Runtime::load(const std::filesystem::path& path, const std::vector<NamedTensor>& state) {
  detail::load_training(*core_, nullptr, path, {model_, {}, unsharded(state)});
}

void Runtime::load(const std::filesystem::path& path, const optim::Optimizers& optimizers,
                   const std::vector<NamedTensor>& state) {
  detail::load_training(*core_, nullptr, path, {model_, optimizers.list(), unsharded(state)});
}

void Runtime::suspend() {
  core_->suspend();
}

void Runtime::close() {
  core_->close();
  model_ = {};
}

bool Runtime::closed() const {
  return core_->closed();
}

}  // namespace twinmem
