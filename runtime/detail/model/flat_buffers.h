#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include <twinmem/runtime/runtime.h>
#include <twinmem/stateful_tensor/detail/torch/internals.h>

namespace twinmem::detail {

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
    WeakTensor tensor;
    std::string name;
    TensorKind kind;
  };
  using Buffer = absl::flat_hash_map<TensorKey, Part>;

  /// Forgets the parts that have died or have been given other memory.
  static void purge(StorageKey storage, Buffer& buffer);
  void purge();

  absl::flat_hash_map<StorageKey, Buffer> buffers_;
};

}  // namespace twinmem::detail
