#include <twinmem/runtime/detail/manual/tensor_registry.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {
namespace {

std::uint32_t version_of(const at::Tensor& payload) {
  const auto& counter = payload.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

bool shows(const at::Tensor& payload, const Block& block) {
  return Block::of(*payload.storage().unsafeGetStorageImpl()) == &block;
}

void show(const at::Tensor& payload, Block& block) {
  payload.set_data(tensor_on(block.make_storage(0, block.bytes()), payload));
}

}  // namespace

TensorRegistry::TensorRegistry(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {
  engine_->follows_storages = false;
  engine_->transfers().written_unannounced = [this](TensorId id) {
    return changed_since_last_look(id);
  };
}

TensorRegistry::~TensorRegistry() {
  for (const Member& member : members_) {
    if (!member.tensor) continue;
    try {
      detach(*member.tensor);
    } catch (const std::exception& error) {
      log(LogLevel::Info, "could not hand a tensor back: ", error.what());
    }
    assign(*member.tensor, nullptr, -1);
  }
  engine_->transfers().written_unannounced = nullptr;
}

bool TensorRegistry::changed_since_last_look(TensorId id) {
  Member& member = members_[id];
  const std::uint32_t version = version_of(stored(*member.tensor));
  return std::exchange(member.version, version) != version;
}

TensorId TensorRegistry::add(const std::shared_ptr<StatefulTensor>& tensor) {
  engine_->check_callable("register");
  if (!tensor) fail<InvalidArgumentError>("register was given no tensor");
  if (keeper_of(*tensor) == this) return id_of(*tensor);
  if (keeper_of(*tensor) != nullptr) {
    fail<StateError>("the tensor \"", tensor->name(), "\" is registered with another manager");
  }
  const std::string name = tensor->name().empty() ? text("tensor ", added_count_) : tensor->name();
  const TensorId id = engine_->residency().add(name, tensor->kind());
  ++added_count_;
  if (id >= std::ssize(members_)) members_.resize(id + 1);
  if (stored(*tensor).defined()) attach(id, stored(*tensor));
  members_[id].tensor = tensor;
  assign(*tensor, this, id);
  if (tensor->state() == TensorState::Compute) begin_compute(*tensor, writing(*tensor));
  return id;
}

void TensorRegistry::remove(const std::shared_ptr<StatefulTensor>& tensor) {
  engine_->check_callable("unregister");
  if (!tensor || keeper_of(*tensor) != this) {
    fail<StateError>("unregister was given a tensor that is not registered with this manager");
  }
  detach(*tensor);
  if (tensor->state() == TensorState::Compute) end_compute(*tensor);
  const TensorId id = id_of(*tensor);
  assign(*tensor, nullptr, -1);
  members_[id] = {};
}

void TensorRegistry::attach(TensorId id, const at::Tensor& payload) {
  const std::string& name = engine_->residency().name(id);
  const c10::Device device = engine_->device().torch_device();
  if (payload.is_cuda() && payload.device() != device) {
    fail<InvalidArgumentError>("the payload of \"", name, "\" is on ", payload.device().str(),
                               ", but its manager is for ", engine_->device().name());
  }
  if (Block::of(*payload.storage().unsafeGetStorageImpl()) != nullptr) {
    fail<StateError>("the payload of \"", name, "\" is already placed as part of another tensor. ",
                     "Use payload_relay to hand it over, or clone it");
  }
  if (payload.numel() == 0) {
    engine_->remove(id);
    return;
  }
  auto block = engine_->transfers().new_block(id, static_cast<std::int64_t>(payload.nbytes()));
  c10::DataPtr borrowed = data_kept_by(payload.storage(), payload.data_ptr(), payload.device());
  if (engine_->backend().owns(borrowed)) {
    block->take_device_memory(std::move(borrowed));
  } else {
    block->borrow_host_memory(std::move(borrowed));
  }
  engine_->admit(std::move(block));
  // A CPU tensor of a GPU's manager stays one until it has been on the device.
  if (payload.device() == device) show(payload, *engine_->transfers().block(id));
  members_[id].version = version_of(payload);
  if (engine_->residency().entry(id).pins > 0) {
    engine_->pin({id, Access::Read});
    engine_->unpin(id);
  }
}

void TensorRegistry::detach(StatefulTensor& tensor) {
  if (!stored(tensor).defined()) return;
  const at::Tensor values = payload(tensor, false);
  if (!values.is_same(stored(tensor))) stored(tensor).set_data(values);
  engine_->remove(id_of(tensor));
}

Ledger TensorRegistry::ledger() const {
  Ledger ledger;
  for (const Member& member : members_) {
    if (!member.tensor) continue;
    ledger.add(on_device(*member.tensor) ? Place::Device : Place::Host, member.tensor->state(),
               member.tensor->bytes());
  }
  return ledger;
}

bool TensorRegistry::on_device(const StatefulTensor& tensor) const {
  return engine_->residency().entry(id_of(tensor)).on_device;
}

at::Tensor TensorRegistry::payload(const StatefulTensor& tensor, bool write) {
  engine_->check_callable("payload");
  const TensorId id = id_of(tensor);
  const at::Tensor& values = stored(tensor);
  Block* block = engine_->transfers().block(id);
  if (block == nullptr) return values;
  if (on_device(tensor)) {
    if (write) engine_->residency().mark_written(id);
    block->prepare(write || writing(tensor));
    if (!shows(values, *block)) show(values, *block);
    return values;
  }
  if (block->borrows()) return values;
  return tensor_on(block->host_storage(), values);
}

void TensorRegistry::begin_compute(const StatefulTensor& tensor, bool write) {
  engine_->check_callable("trans_state");
  engine_->pin({id_of(tensor), write ? Access::Write : Access::Read});
}

void TensorRegistry::end_compute(const StatefulTensor& tensor) {
  engine_->check_callable("trans_state");
  const TensorId id = id_of(tensor);
  if (stored(tensor).defined() && changed_since_last_look(id))
    engine_->residency().mark_written(id);
  engine_->unpin(id);
}

void TensorRegistry::replace(StatefulTensor& tensor, const at::Tensor& payload) {
  engine_->check_callable("a change of payload");
  if (payload.defined()) {
    attach(id_of(tensor), payload);
  } else {
    engine_->remove(id_of(tensor));
  }
  stored(tensor) = payload;
}

void TensorRegistry::move(StatefulTensor& tensor, const Where& where) {
  engine_->check_callable("move_to");
  if (where.device && *where.device != engine_->device()) {
    fail<InvalidArgumentError>("the tensor \"", tensor.name(),
                               "\" can only move to its manager's device");
  }
  const TensorId id = id_of(tensor);
  if (engine_->transfers().block(id) == nullptr) return;
  engine_->move(id, where.place);
  if (where.place == Place::Device) payload(tensor, false);
}

at::Tensor TensorRegistry::take(StatefulTensor& tensor) {
  engine_->check_callable("payload_relay");
  detach(tensor);
  return stored(tensor);
}

}  // namespace twinmem::detail
