#include <twinmem/runtime/detail/checkpoint/reader.h>
#include <twinmem/runtime/detail/checkpoint/writer.h>
#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/runtime/runtime.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem {
namespace {

std::vector<detail::Piece> pieces_of(const ModelTensors& model,
                                     const std::vector<NamedTensor>& state) {
  std::vector<detail::Piece> pieces;
  detail::add_pieces(pieces, detail::kModelSection, model.weights);
  detail::add_pieces(pieces, detail::kModelSection, model.buffers);
  detail::add_pieces(pieces, "state", state);
  return pieces;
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
          {options.memory_limit, options.model_data_limit, options.host_limit})),
      core_(std::make_shared<detail::RuntimeCore>(engine_)),
      model_(model) {
  if (!options.weights) {
    check_has_values(model);
    core_->take_model(model);
    return;
  }
  detail::CheckpointReader reader(*options.weights);
  const auto pieces = pieces_of(model, {});
  reader.check(pieces, true);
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

std::shared_ptr<void> Runtime::use(const std::vector<at::Tensor>& tensors, bool write) {
  return core_->use(tensors, write);
}

void Runtime::save(const std::filesystem::path& folder, const std::vector<NamedTensor>& state) {
  core_->quiesce("save");
  const auto pieces = pieces_of(model_, state);
  detail::CheckpointWriter writer(folder);
  writer.commit({detail::CheckpointWriter::write(folder, writer.id(), 0, pieces)}, "null");
}

void Runtime::load(const std::filesystem::path& path, const std::vector<NamedTensor>& state) {
  core_->quiesce("load");
  const auto pieces = pieces_of(model_, state);
  detail::CheckpointReader reader(path);
  reader.check(pieces, state.empty());
  for (const detail::Piece& piece : pieces) {
    // An optimizer that keeps more precision than the weights must hear of the write.
    const auto writing = state.empty() ? use({piece.values}, true) : nullptr;
    reader.read({piece});
  }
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
