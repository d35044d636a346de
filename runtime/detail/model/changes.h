#pragma once

#include <cstdint>

#include <absl/container/flat_hash_map.h>

#include <twinmem/stateful_tensor/detail/torch/internals.h>

namespace twinmem::detail {

/// Knows which tensors still have the values that they came with. Calls need the Lock.
///
/// A version counter would miss a write through `.data`, which is how many loops keep an average.
/// So it decides only for buffers, whose ops the runtime does not see.
class Changes {
 public:
  /// From now on, `changed(tensor)` is false until its memory is written or replaced.
  void watch(const at::Tensor& tensor);
  void note_write(const at::Tensor& tensor);
  /// True for a tensor that was never watched.
  [[nodiscard]] bool changed(const at::Tensor& tensor) const;

 private:
  struct Unchanged {
    WeakStorage storage;
    std::uint32_t version = 0;
  };

  absl::flat_hash_map<StorageKey, Unchanged> unchanged_;
};

}  // namespace twinmem::detail
