#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include <twinmem/runtime/runtime.h>

namespace twinmem::detail {

/// The tensors that are on the storage of `tensor`, itself included.
std::size_t holder_count(const at::Tensor& tensor);

/// Finds out when the parts of a flat buffer may get storages of their own: once nothing else
/// refers to the buffer. Until then a write through either must show in the other.
class FlatBuffers {
 public:
  struct Parts {
    std::vector<NamedTensor> tensors;
    std::vector<TensorKind> kinds;
  };

  /// Notes a part. Returns all parts of its buffer if they may be cut loose, and else none.
  Parts add(const at::Tensor& tensor, const std::string& name, TensorKind kind);
  /// Gives up the parts that wait on the storage of `tensor`.
  Parts remove(const at::Tensor& tensor);
  /// The kind of a part that waits on the storage of `tensor`, if there is one.
  [[nodiscard]] std::optional<TensorKind> kind_beside(const at::Tensor& tensor) const;
  /// The name of a part that is still waiting, or empty.
  [[nodiscard]] std::string any_waiting();

 private:
  struct Part {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    std::string name;
    TensorKind kind;
  };
  using Buffer = absl::flat_hash_map<const c10::TensorImpl*, Part>;

  /// Forgets the parts that have died or have been given other memory.
  static void purge(const c10::StorageImpl* storage, Buffer& buffer);
  void purge();

  absl::flat_hash_map<const c10::StorageImpl*, Buffer> buffers_;
};

}  // namespace twinmem::detail
