#include <algorithm>

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include <twinmem/runtime/sharded_param.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/rounding.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem {
namespace {

using detail::fail;

const at::Tensor& checked(const at::Tensor& whole) {
  detail::check_dense(whole, "a sharded tensor");
  return whole;
}

}  // namespace

ShardedTensor::ShardedTensor(const at::Tensor& whole, std::string name,
                             std::optional<TensorState> state, TensorKind kind)
    : StatefulTensor(checked(whole), std::move(name), state, kind),
      origin_shape_(whole.sizes().vec()),
      origin_numel_(whole.numel()),
      origin_dtype_(whole.scalar_type()) {}

void ShardedTensor::shard(int rank, int ranks) {
  const detail::Lock lock;
  if (rank < 0 || rank >= ranks)
    fail<InvalidArgumentError>("there is no rank ", rank, " of ", ranks);
  if (is_sharded_ || state() == TensorState::Free) {
    fail<StateError>("shard needs a whole payload, but the tensor \"", name(), "\" is ",
                     is_sharded_ ? "a shard already" : "FREE");
  }
  const c10::NoGradGuard no_grad;
  const at::Tensor whole = payload().reshape({-1});
  const std::int64_t length = detail::divide_up(whole.numel(), ranks);
  const at::Tensor own = whole.slice(0, rank * length, (rank + 1) * length);
  const at::Tensor padded = whole.new_zeros({length});
  padded.slice(0, 0, own.numel()).copy_(own);
  payload_reset(padded);
  is_sharded_ = true;
}

void ShardedTensor::unshard(const at::Tensor& gathered) {
  const detail::Lock lock;
  detail::check_dense(gathered, "unshard");
  if (gathered.numel() < origin_numel_) {
    fail<InvalidArgumentError>("the tensor \"", name(), "\" has ", origin_numel_,
                               " elements, but unshard was given ", gathered.numel());
  }
  const c10::NoGradGuard no_grad;
  const at::Tensor whole = gathered.reshape({-1}).slice(0, 0, origin_numel_).view(origin_shape_);
  payload_reset(gathered.numel() > origin_numel_ ? whole.clone() : whole);
  is_sharded_ = false;
}

ShardedParam::ShardedParam(const at::Tensor& whole, const std::string& name)
    : data_(std::make_shared<ShardedTensor>(checked(whole).detach(), name, std::nullopt,
                                            TensorKind::Weight)),
      saved_grad_(std::make_shared<StatefulTensor>(at::Tensor(), name + ".grad", std::nullopt,
                                                   TensorKind::Gradient)) {}

void ShardedParam::register_with(StatefulTensorManager& manager) const {
  manager.register_tensor(data_);
  try {
    manager.register_tensor(saved_grad_);
  } catch (const std::exception&) {
    manager.unregister_tensor(data_);
    throw;
  }
}

MemoryUsage ShardedParam::memory_usage() const {
  const MemoryUsage data = twinmem::memory_usage(*data_);
  const MemoryUsage gradient = twinmem::memory_usage(*saved_grad_);
  return {data.device_bytes + gradient.device_bytes, data.host_bytes + gradient.host_bytes};
}

}  // namespace twinmem
