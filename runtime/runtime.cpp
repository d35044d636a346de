#include <algorithm>

#include <twinmem/runtime/detail/checkpoint/reader.h>
#include <twinmem/runtime/detail/checkpoint/training.h>
#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/runtime/detail/torch/op_table.h>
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

void check_has_values(const ModelTensors& model, const char* way_out) {
  for (const auto* list : {&model.weights, &model.buffers}) {
    for (const auto& [name, tensor] : *list) {
      if (!tensor.defined() || !tensor.is_meta()) continue;
      detail::fail<InvalidArgumentError>(name, " is on the meta device, so it has no values. ",
                                         way_out);
    }
  }
}

}  // namespace

Runtime::Runtime(const ModelTensors& model, const ManageOptions& options)
    : Manager(detail::Engine::create(options.device, options.policy.get(),
                                     {options.memory_limit, options.model_data_limit,
                                      options.host_limit, options.disk, options.disk_limit},
                                     detail::Engine::Payloads::FollowStorages)),
      core_(detail::RuntimeCore::create(engine_, options.activations)),
      model_(model) {
  if (!options.weights) {
    check_has_values(model, "Name files that hold them in the option `weights`");
    core_->take_model(model);
    return;
  }
  detail::CheckpointReader reader(*options.weights);
  const auto pieces = detail::model_pieces(model);
  reader.check(pieces, true);
  reader.check_index();
  core_->take_model(model);
  try {
    reader.read_or_refer(pieces, *core_);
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

void Runtime::manage_tensors(const std::vector<at::Tensor>& tensors, const std::string& name) {
  ModelTensors member;
  for (const at::Tensor& tensor : tensors) {
    const std::string key = std::to_string(member.weights.size());
    if (tensor.defined() && !tensor.is_leaf()) {
      detail::fail<InvalidArgumentError>(name, ".", key, " is part of a graph. Detach it first");
    }
    member.weights.push_back({key, tensor});
  }
  add_member(std::move(member), name, true);
}

void Runtime::add_member(ModelTensors member, const std::string& name, bool replaces) {
  detail::RuntimeCore::check_member_name(name);
  const std::shared_ptr<void> no_save = core_->guard(replaces ? "manage_tensors" : "manage_module");
  const detail::Lock lock;
  const auto clashes = [&](const NamedTensor& own) {
    return own.name == name || own.name.starts_with(name + ".");
  };
  const bool known = core_->members().contains(name);
  if ((known && !replaces) || std::ranges::any_of(model_.weights, clashes)) {
    detail::fail<InvalidArgumentError>("the name ", name, " is taken. Choose another");
  }
  std::vector<at::Tensor> fresh;
  for (auto* list : {&member.weights, &member.buffers}) {
    for (NamedTensor& each : *list) {
      each.name = detail::text(name, ".", each.name);
      if (!known && each.tensor.defined() && !core_->holds(each.tensor)) {
        fresh.push_back(each.tensor);
      }
    }
  }
  check_has_values(member, "Build it on the CPU");
  core_->take_more(member);
  core_->watch_changes(fresh);
  core_->members()[name] = std::move(member);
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

void trust_ops(const std::string& op_namespace) {
  const detail::Lock lock;
  detail::trust_namespace(op_namespace);
}

}  // namespace twinmem
