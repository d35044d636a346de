#include <absl/strings/str_join.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>

#include <twinmem/stateful_tensor/detail/backend.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/emulated/allocator.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {
namespace {

at::Tensor empty_tensor_on(c10::Storage storage, c10::ScalarType type) {
  const c10::DispatchKeySet keys(storage.device().is_cuda() ? c10::DispatchKey::CUDA
                                                            : c10::DispatchKey::CPU);
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                  c10::scalarTypeToTypeMeta(type));
}

}  // namespace

void check_dense(const at::Tensor& tensor, const char* operation) {
  if (!tensor.defined()) fail<InvalidArgumentError>(operation, " was given no tensor");
  const bool ordinary = tensor.layout() == c10::kStrided && !tensor.is_nested() &&
                        !tensor.is_quantized() && (tensor.is_cpu() || tensor.is_cuda()) &&
                        !tensor.key_set().has(c10::DispatchKey::Python) && tensor.has_storage();
  if (!ordinary) {
    fail<InvalidArgumentError>(operation,
                               " needs a plain, dense CPU or CUDA tensor, not one of type ",
                               tensor.toString(), " on ", tensor.device().str());
  }
  const std::int64_t needed =
      tensor.storage_offset() * tensor.element_size() + extent_bytes(tensor);
  if (tensor.numel() > 0 && needed > static_cast<std::int64_t>(tensor.storage().nbytes())) {
    fail<StateError>(operation, " was given a tensor whose storage has been freed");
  }
}

void check_same_shape(const at::Tensor& source, const at::Tensor& target, const char* operation) {
  if (source.sizes() == target.sizes()) return;
  fail<InvalidArgumentError>(operation, " cannot copy the shape [",
                             absl::StrJoin(source.sizes(), ", "), "] into the shape [",
                             absl::StrJoin(target.sizes(), ", "), "]");
}

bool is_device_memory(const at::Tensor& tensor) {
  return tensor.is_cuda() || is_emulated_memory(tensor.storage().data());
}

std::int64_t extent_bytes(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return 0;
  std::int64_t last = 0;
  for (std::int64_t i = 0; i < tensor.dim(); ++i) last += (tensor.size(i) - 1) * tensor.stride(i);
  return (last + 1) * tensor.element_size();
}

at::Tensor tensor_on(c10::Storage storage, const at::Tensor& like, std::int64_t offset_bytes) {
  const c10::InferenceMode same_kind(like.is_inference());
  at::Tensor tensor = empty_tensor_on(std::move(storage), like.scalar_type());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      offset_bytes / like.element_size());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

at::Tensor tensor_on(c10::Storage storage, c10::ScalarType type, c10::IntArrayRef sizes,
                     c10::IntArrayRef strides) {
  at::Tensor tensor = empty_tensor_on(std::move(storage), type);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, 0);
  return tensor;
}

at::Tensor raw_alias(const at::Tensor& tensor) {
  return tensor_on(tensor.storage(), tensor, tensor.storage_offset() * tensor.element_size());
}

at::Tensor bytes_of(const c10::Storage& storage, std::int64_t begin, std::int64_t end) {
  at::Tensor tensor = empty_tensor_on(storage, c10::kByte);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef{end - begin}, {1}, begin);
  return tensor;
}

at::Tensor bytes_of(const c10::Storage& storage) {
  return bytes_of(storage, 0, static_cast<std::int64_t>(storage.nbytes()));
}

c10::Storage device_storage(Backend& backend, std::int64_t bytes) {
  c10::DataPtr data(nullptr, backend.torch_device());
  if (bytes > 0) data = backend.allocate(bytes).data;
  return {c10::Storage::use_byte_size_t(), static_cast<std::size_t>(bytes), std::move(data),
          backend.allocator(), true};
}

c10::Storage plain_cpu_storage(std::int64_t bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<std::size_t>(bytes),
          allocate_plain_cpu(bytes), c10::GetCPUAllocator(), true};
}

}  // namespace twinmem::detail
