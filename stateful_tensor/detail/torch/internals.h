#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include <ATen/core/Tensor.h>

// What twinmem needs of the insides of PyTorch's tensors and storages. PyTorch promises none of it
// from one version to the next, so other folders use these functions in its place.
namespace twinmem::detail {

/// Tells tensors apart. Aliases of the same memory have different keys. A key keeps nothing alive,
/// so a new tensor may get the key of a dead one.
using TensorKey = const c10::TensorImpl*;
/// The same for storages. All aliases and views of a tensor have the same one.
using StorageKey = const c10::StorageImpl*;
/// These keep the key from being used again, but not the memory from being freed.
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

inline TensorKey key_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl();
}

/// The storage of any tensor. It is null for an undefined or sparse one.
inline const c10::Storage& storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage();
}

inline StorageKey storage_key(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl();
}

inline StorageKey storage_key(const at::Tensor& tensor) {
  return storage_key(storage_of(tensor));
}

inline StorageKey storage_key(const WeakStorage& storage) {
  return storage._unsafe_get_target();
}

inline WeakTensor weak_tensor(const at::Tensor& tensor) {
  return WeakTensor(tensor.getIntrusivePtr());
}

/// Undefined if the tensor has died.
inline at::Tensor strong_tensor(const WeakTensor& tensor) {
  return at::Tensor(tensor.lock());
}

/// Unlike `data_ptr()`, this does not throw for a sealed storage or that of a fake tensor.
inline const c10::DataPtr& unchecked_data_ptr(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
}

inline const c10::DataPtr& unchecked_data_ptr(c10::StorageImpl& storage) {
  return storage._mutable_data_ptr_no_checks();
}

/// The version counter, which every in-place op raises. It is zero for an inference tensor.
std::uint32_t version_of(const at::Tensor& tensor);
/// Raises it, so that a backward pass which saved the old values fails.
void count_write(const at::Tensor& tensor);

/// How many tensors are on the storage of `tensor`, itself included.
std::size_t holder_count(const at::Tensor& tensor);
/// How many references there are to `storage`, the argument included.
std::size_t holder_count(const c10::Storage& storage);
/// How many references C++ code has to `tensor`, the argument included.
std::size_t cpp_reference_count(const at::Tensor& tensor);

/// `tensor.set_data(other)`, but it also crosses to and from the meta device.
void assign_data(const at::Tensor& tensor, const at::Tensor& other);

/// Takes the memory from a storage, and makes every request for its pointer throw `message`.
void seal_storage(const c10::Storage& storage, std::string message);
/// The same, but the storage keeps its memory.
void forbid_access(const c10::Storage& storage, std::string message);
/// Lets a sealed storage be given memory and used again.
void unseal_storage(const c10::Storage& storage);

/// Has `callback` run whenever PyTorch makes an alias of `tensor`, also where no op is dispatched:
/// in `tensor.data`, and so in pickling. It replaces an earlier one, and null removes it.
void set_alias_callback(const at::Tensor& tensor, std::function<void()> callback);

/// Has PyTorch take all CPU memory from `allocator`. This cannot be undone, since tensors keep a
/// pointer to the allocator that made them.
void replace_cpu_allocator(c10::Allocator* allocator);

}  // namespace twinmem::detail
