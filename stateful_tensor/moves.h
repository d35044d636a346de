#pragma once

#include <cstdint>

#include <twinmem/stateful_tensor/stateful_tensor.h>

namespace twinmem {

/// A plain or a stateful tensor, for the calls that take both.
class AnyTensor {
 public:
  AnyTensor(at::Tensor tensor) : plain(std::move(tensor)) {}
  AnyTensor(StatefulTensor& tensor) : stateful(&tensor) {}

  at::Tensor plain;
  StatefulTensor* stateful = nullptr;
};

struct MemoryUsage {
  std::int64_t device_bytes = 0;
  std::int64_t host_bytes = 0;

  bool operator==(const MemoryUsage&) const = default;
};

/// Copies `source` into `target`, converting the dtype, and leaves `source` empty (`Free`, if it is
/// stateful). The shapes must be equal. Moving a tensor onto itself does nothing.
TWINMEM_API void tensor_move(const AnyTensor& source, const AnyTensor& target);
/// Relocates a tensor in place: it stays the same object.
TWINMEM_API void move_inline(const AnyTensor& tensor, const Where& where);
TWINMEM_API void move_to_cpu(const AnyTensor& tensor);
TWINMEM_API MemoryUsage memory_usage(const AnyTensor& tensor);

/// Gives a tensor whose storage was freed new memory, without values.
TWINMEM_API void alloc_storage(const at::Tensor& tensor);
/// Frees the storage while the shape stays. The tensor must cover its whole storage.
TWINMEM_API void free_storage(const at::Tensor& tensor);

}  // namespace twinmem
