#pragma once

#include <absl/container/flat_hash_map.h>

#include <twinmem/stateful_tensor/detail/torch/internals.h>

namespace twinmem::detail {

struct ShardedWeight;

/// Finds the weight of a sharded model that a tensor's storage belongs to. Calls need the Lock.
class Directory {
 public:
  void add_whole(ShardedWeight& weight);
  void add_gradient(ShardedWeight& weight, const at::Tensor& share);

  /// The weight that `tensor` shows in its whole shape, or is a view of. Null if there is none.
  [[nodiscard]] ShardedWeight* whole_of(const at::Tensor& tensor) const;
  /// The weight whose gradient `tensor` is a share of, or null.
  [[nodiscard]] ShardedWeight* gradient_of(const at::Tensor& tensor) const;

 private:
  struct Entry {
    ShardedWeight* weight = nullptr;
    /// It keeps the key from being used again.
    WeakStorage storage;
  };
  using Entries = absl::flat_hash_map<StorageKey, Entry>;

  static ShardedWeight* find(const Entries& entries, const at::Tensor& tensor);

  Entries wholes_;
  Entries gradients_;
};

}  // namespace twinmem::detail
