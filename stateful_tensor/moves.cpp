#include <ATen/core/grad_mode.h>
#include <c10/core/DeviceGuard.h>

#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/block.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>
#include <twinmem/stateful_tensor/moves.h>

namespace twinmem {
namespace {

using detail::fail;
using detail::Lock;

void check_unmanaged(const at::Tensor& tensor, const char* operation) {
  if (detail::Block::of(tensor.storage()) == nullptr) return;
  fail<StateError>(operation, " was given memory that a manager places. Pass the StatefulTensor, ",
                   "or close the runtime first");
}

c10::Storage storage_at(const Where& where, std::int64_t bytes) {
  return where.device ? detail::device_storage(where.device->state()->backend(), bytes)
                      : detail::plain_cpu_storage(bytes);
}

}  // namespace

void tensor_move(const AnyTensor& source, const AnyTensor& target) {
  const Lock lock;
  const auto values_of = [](const AnyTensor& tensor, const char* role) {
    if (tensor.stateful != nullptr && tensor.stateful->state() == TensorState::Free) {
      fail<StateError>("the ", role, " of tensor_move, \"", tensor.stateful->name(), "\", is FREE");
    }
    at::Tensor values = tensor.stateful != nullptr ? tensor.stateful->payload() : tensor.plain;
    detail::check_dense(values, "tensor_move");
    return values;
  };
  const at::Tensor from = values_of(source, "source");
  const at::Tensor to = values_of(target, "target");
  const bool same_elements = from.const_data_ptr() == to.const_data_ptr() && from.numel() > 0 &&
                             from.sizes() == to.sizes() && from.strides() == to.strides() &&
                             from.dtype() == to.dtype();
  if (from.is_same(to) || same_elements) return;
  detail::check_same_shape(from, to, "tensor_move");
  if (source.stateful == nullptr) check_unmanaged(from, "tensor_move");

  const at::NoGradGuard no_grad;
  if (target.stateful != nullptr) {
    target.stateful->payload_copy(from);
  } else {
    to.copy_(from);
  }
  if (source.stateful != nullptr) {
    source.stateful->set_null();
  } else {
    from.set_data(from.new_empty({0}));
  }
}

void move_inline(const AnyTensor& tensor, const Where& where) {
  if (tensor.stateful != nullptr) {
    tensor.stateful->move_to(where);
    return;
  }
  const Lock lock;
  const at::Tensor& plain = tensor.plain;
  detail::check_dense(plain, "move_inline");
  check_unmanaged(plain, "move_inline");
  const bool there = where.device
                         ? where.device->state()->backend().owns(plain.storage().data_ptr())
                         : detail::is_device_memory(plain) == (where.place == Place::Device);
  if (there) return;
  if (where.place == Place::Device && !where.device) {
    if (detail::cuda_device_count() == 0) {
      fail<InvalidArgumentError>("there is no GPU, and the tensor has no manager. Pass the ",
                                 "emulated Device to move it to");
    }
    move_inline(tensor, Device("cuda"));
    return;
  }
  const at::NoGradGuard no_grad;
  const at::Tensor dense = plain.is_non_overlapping_and_dense() ? plain : plain.contiguous();
  const at::Tensor moved = detail::tensor_on(storage_at(where, detail::extent_bytes(dense)), dense);
  moved.copy_(dense);
  plain.set_data(moved);
}

void move_to_cpu(const AnyTensor& tensor) {
  move_inline(tensor, Place::Host);
}

MemoryUsage memory_usage(const AnyTensor& tensor) {
  const Lock lock;
  std::int64_t bytes = 0;
  bool on_device = false;
  if (tensor.stateful != nullptr) {
    bytes = tensor.stateful->bytes();
    on_device = tensor.stateful->on_device();
  } else if (!tensor.plain.has_storage() || tensor.plain.storage().nbytes() > 0) {
    detail::check_dense(tensor.plain, "memory_usage");
    const auto* block = detail::Block::of(tensor.plain.storage());
    bytes = static_cast<std::int64_t>(tensor.plain.nbytes());
    on_device = block != nullptr ? block->on_device() : detail::is_device_memory(tensor.plain);
  }
  return on_device ? MemoryUsage{.device_bytes = bytes} : MemoryUsage{.host_bytes = bytes};
}

void alloc_storage(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage() || !tensor.storage().resizable()) {
    fail<InvalidArgumentError>("alloc_storage needs a tensor whose storage can be resized");
  }
  const c10::Storage& storage = tensor.storage();
  const std::int64_t bytes =
      tensor.storage_offset() * tensor.element_size() + detail::extent_bytes(tensor);
  if (storage.nbytes() > 0 || bytes == 0) return;
  const c10::DeviceGuard guard(tensor.device());
  storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
  storage.set_nbytes(bytes);
}

void free_storage(const at::Tensor& tensor) {
  const Lock lock;
  if (tensor.defined() && tensor.has_storage() && tensor.storage().nbytes() == 0) return;
  detail::check_dense(tensor, "free_storage");
  check_unmanaged(tensor, "free_storage");
  const c10::Storage& storage = tensor.storage();
  if (!storage.resizable() || storage.nbytes() != tensor.nbytes()) {
    fail<InvalidArgumentError>(
        "free_storage needs a tensor that covers a resizable storage. This one ",
        storage.resizable() ? "is a view of a larger one" : "cannot be resized");
  }
  storage.set_data_ptr_noswap({nullptr, tensor.device()});
  storage.set_nbytes(0);
}

}  // namespace twinmem
