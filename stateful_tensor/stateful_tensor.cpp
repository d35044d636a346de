#include <ATen/core/grad_mode.h>

#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/tensor_keeper.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>
#include <twinmem/stateful_tensor/moves.h>

namespace twinmem {

using detail::fail;
using detail::Lock;

StatefulTensor::StatefulTensor(const at::Tensor& payload, std::string name,
                               std::optional<TensorState> state, TensorKind kind)
    : name_(std::move(name)), kind_(kind) {
  if (kind == TensorKind::Activation) {
    fail<InvalidArgumentError>("a stateful tensor is model data, so its kind is weight, gradient, ",
                               "optimizer_state or other");
  }
  if (payload.defined()) payload_reset(payload);
  if (state && (*state == TensorState::Free) == payload.defined()) {
    fail<InvalidArgumentError>("a stateful tensor ", payload.defined() ? "with" : "without",
                               " a payload cannot start as ", to_string(*state));
  }
  state_ = state.value_or(state_);
}

void StatefulTensor::need_payload(const char* operation) const {
  if (state_ != TensorState::Free) return;
  fail<StateError>(operation, " needs a payload, but the tensor \"", name_,
                   "\" is FREE. Give it one with payload_reset or payload_relay");
}

at::Tensor StatefulTensor::payload() const {
  const Lock lock;
  return keeper_ != nullptr && payload_.defined() ? keeper_->payload(*this, false) : payload_;
}

TensorState StatefulTensor::state() const {
  const Lock lock;
  return state_;
}

bool StatefulTensor::on_device() const {
  const Lock lock;
  if (!payload_.defined()) return false;
  return keeper_ != nullptr ? keeper_->on_device(*this) : detail::is_device_memory(payload_);
}

std::int64_t StatefulTensor::bytes() const {
  const Lock lock;
  return payload_.defined() ? static_cast<std::int64_t>(payload_.nbytes()) : 0;
}

void StatefulTensor::trans_state(TensorState state, bool read_only) {
  const Lock lock;
  if (state == TensorState::Free) {
    set_null();
    return;
  }
  if (state_ == TensorState::Free) {
    need_payload(detail::text("the transition to ", to_string(state)).c_str());
  }
  if (keeper_ != nullptr && state_ == TensorState::Compute) keeper_->end_compute(*this);
  if (keeper_ != nullptr && state == TensorState::Compute)
    keeper_->begin_compute(*this, !read_only);
  state_ = state;
  read_only_ = read_only;
}

void StatefulTensor::payload_copy(const at::Tensor& values) {
  const Lock lock;
  need_payload("payload_copy");
  detail::check_dense(values, "payload_copy");
  detail::check_same_shape(values, payload_, "payload_copy");
  const at::NoGradGuard no_grad;
  (keeper_ != nullptr ? keeper_->payload(*this, true) : payload_).copy_(values);
}

void StatefulTensor::payload_reset(const at::Tensor& payload) {
  const Lock lock;
  detail::check_dense(payload, "payload_reset");
  if (payload.is_same(payload_)) return;
  const at::Tensor dense = payload.is_non_overlapping_and_dense() ? payload : payload.contiguous();
  if (keeper_ != nullptr) {
    keeper_->replace(*this, dense);
  } else {
    payload_ = dense;
  }
  if (state_ == TensorState::Free) state_ = TensorState::Hold;
}

void StatefulTensor::payload_relay(StatefulTensor& other) {
  const Lock lock;
  if (&other == this) return;
  other.need_payload("payload_relay");
  if (state_ != TensorState::Free) {
    fail<StateError>("payload_relay would overwrite the tensor \"", name_, "\", which is ",
                     to_string(state_), ". Call set_null first");
  }
  const at::Tensor taken = other.keeper_ != nullptr ? other.keeper_->take(other) : other.payload_;
  try {
    payload_reset(taken);
  } catch (const std::exception&) {
    if (other.keeper_ != nullptr) other.keeper_->replace(other, taken);
    throw;
  }
  other.set_null();
}

void StatefulTensor::set_null() {
  const Lock lock;
  if (keeper_ != nullptr) {
    keeper_->replace(*this, {});
    if (state_ == TensorState::Compute) keeper_->end_compute(*this);
  }
  payload_.reset();
  state_ = TensorState::Free;
}

void StatefulTensor::move_to(const Where& where) {
  const Lock lock;
  need_payload("move_to");
  if (keeper_ != nullptr) {
    keeper_->move(*this, where);
  } else {
    move_inline(payload_, where);
  }
}

}  // namespace twinmem
