#include <twinmem/runtime/detail/manual/tensor_registry.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {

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
}

bool TensorRegistry::written_unannounced(TensorId id) {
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
  const TensorId id = engine_->add_tensor(name, tensor->kind());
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
  const std::string& name = engine_->name(id);
  const c10::Device device = engine_->device().torch_device();
  if (payload.is_cuda() && payload.device() != device) {
    fail<InvalidArgumentError>("the payload of \"", name, "\" is on ", payload.device().str(),
                               ", but its manager is for ", engine_->device().name());
  }
  if (locate(payload)) {
    fail<StateError>("the payload of \"", name, "\" is already placed as part of another tensor. ",
                     "Use payload_relay to hand it over, or clone it");
  }
  if (payload.numel() == 0) {
    engine_->remove(id);
    return;
  }
  engine_->borrow(id, payload);
  // A CPU tensor of a GPU's manager stays one until it has been on the device.
  if (payload.device() == device) point_at_block(id, payload);
  members_[id].version = version_of(payload);
}

void TensorRegistry::point_at_block(TensorId id, const at::Tensor& payload) {
  payload.set_data(tensor_on(engine_->make_storage(id), payload));
}

void TensorRegistry::detach(StatefulTensor& tensor) {
  if (!stored(tensor).defined()) return;
  at::Tensor values = payload(tensor, false);
  // The host's memory must stay free for the tensors that are still on the disk.
  if (engine_->has_disk() && !on_device(tensor) && !values.is_same(stored(tensor))) {
    const c10::Storage own =
        plain_cpu_storage(static_cast<std::int64_t>(values.storage().nbytes()));
    bytes_of(own).copy_(bytes_of(values.storage()));
    values = tensor_on(own, values);
  }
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
  return engine_->entry(id_of(tensor)).on_device;
}

at::Tensor TensorRegistry::payload(const StatefulTensor& tensor, bool write) {
  engine_->check_callable("payload");
  const TensorId id = id_of(tensor);
  const at::Tensor& values = stored(tensor);
  if (!engine_->entry(id).present) return values;
  if (on_device(tensor)) {
    if (write) engine_->mark_written(id);
    engine_->prepare(id, write || writing(tensor));
    const Managed shown = locate(values);
    if (shown.engine != engine_.get() || shown.id != id) point_at_block(id, values);
    return values;
  }
  const c10::Storage host = engine_->host_storage(id);
  return host ? tensor_on(host, values) : values;
}

void TensorRegistry::begin_compute(const StatefulTensor& tensor, bool write) {
  engine_->check_callable("trans_state");
  engine_->pin({id_of(tensor), write ? Access::Write : Access::Read});
}

void TensorRegistry::end_compute(const StatefulTensor& tensor) {
  engine_->check_callable("trans_state");
  const TensorId id = id_of(tensor);
  if (stored(tensor).defined() && written_unannounced(id)) engine_->mark_written(id);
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
  if (!engine_->entry(id).present) return;
  engine_->move(id, where.place);
  if (where.place == Place::Device) payload(tensor, false);
}

at::Tensor TensorRegistry::take(StatefulTensor& tensor) {
  engine_->check_callable("payload_relay");
  detach(tensor);
  return stored(tensor);
}

}  // namespace twinmem::detail
