#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

namespace twinmem::detail {

class Backend;

/// Throws InvalidArgumentError unless `tensor` is an ordinary strided CPU or CUDA tensor.
void check_dense(const at::Tensor& tensor, const char* operation);
void check_same_shape(const at::Tensor& source, const at::Tensor& target, const char* operation);

/// Whether the bytes are in the memory of a GPU or of any emulated device.
bool is_device_memory(const at::Tensor& tensor);

/// Whether both are strided, and show the same elements of one storage in the same way.
inline bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  const auto strided = [](const at::Tensor& tensor) {
    return tensor.has_storage() && tensor.layout() == c10::kStrided && !tensor.is_nested();
  };
  return strided(a) && strided(b) && a.storage().is_alias_of(b.storage()) &&
         a.scalar_type() == b.scalar_type() && a.storage_offset() == b.storage_offset() &&
         a.sizes() == b.sizes() && a.strides() == b.strides() &&
         a.requires_grad() == b.requires_grad();
}

/// The bytes from the first element of `tensor` to the end of its last.
std::int64_t extent_bytes(const at::Tensor& tensor);

/// A tensor with the dtype, shape and strides of `like` that starts `offset_bytes` into `storage`.
at::Tensor tensor_on(c10::Storage storage, const at::Tensor& like, std::int64_t offset_bytes = 0);

/// A tensor of `type` at the start of `storage`.
at::Tensor tensor_on(c10::Storage storage, c10::ScalarType type, c10::IntArrayRef sizes,
                     c10::IntArrayRef strides);
/// A tensor on the same bytes that has no dispatch key of ours, so ops on it are not uses.
at::Tensor raw_alias(const at::Tensor& tensor);
/// A part of a storage as bytes. The result has no dispatch key of ours, so ops on it are not uses.
at::Tensor bytes_of(const c10::Storage& storage, std::int64_t begin, std::int64_t end);
at::Tensor bytes_of(const c10::Storage& storage);

/// A storage in the memory of `backend`. Throws OutOfMemoryError. Needs the Lock.
c10::Storage device_storage(Backend& backend, std::int64_t bytes);
/// A CPU storage that counts for no emulated device.
c10::Storage plain_cpu_storage(std::int64_t bytes);

}  // namespace twinmem::detail
