#pragma once

#include <cstdint>
#include <vector>

#include <twinmem/runtime/runtime.h>

namespace twinmem::detail {

/// Tensors that must stay in one storage, and the part of it that they cover.
struct AliasGroup {
  std::vector<const NamedTensor*> tensors;
  std::int64_t begin_bytes = 0;
  std::int64_t end_bytes = 0;

  explicit AliasGroup(const NamedTensor& tensor);
  [[nodiscard]] std::int64_t bytes() const { return end_bytes - begin_bytes; }
};

/// Groups tensors, in their order, by the memory that they share. Tensors stay together if they
/// overlap, as ties do, or share a storage within one module, as cuDNN's flat weights do. Mere
/// neighbours in a flat buffer are parted, so that they can move one by one.
std::vector<AliasGroup> alias_groups(const std::vector<NamedTensor>& tensors);

}  // namespace twinmem::detail
