#include <algorithm>
#include <string_view>

#include <absl/container/flat_hash_map.h>

#include <twinmem/runtime/detail/model/aliasing.h>
#include <twinmem/stateful_tensor/detail/torch/internals.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {
namespace {

/// The widest element, so that every tensor of a group starts at a whole element.
constexpr std::int64_t kElementAlignment = 16;

std::string_view module_of(const NamedTensor& tensor) {
  const auto dot = tensor.name.rfind('.');
  return std::string_view(tensor.name).substr(0, dot == std::string::npos ? 0 : dot);
}

}  // namespace

AliasGroup::AliasGroup(const NamedTensor& tensor)
    : tensors{&tensor},
      begin_bytes(tensor.tensor.storage_offset() * tensor.tensor.element_size()),
      end_bytes(begin_bytes + extent_bytes(tensor.tensor)) {}

std::vector<AliasGroup> alias_groups(const std::vector<NamedTensor>& tensors) {
  absl::flat_hash_map<StorageKey, std::vector<AliasGroup>> by_storage;
  for (const NamedTensor& tensor : tensors) {
    by_storage[storage_key(tensor.tensor)].emplace_back(tensor);
  }
  std::vector<AliasGroup> groups;
  for (auto& [storage, parts] : by_storage) {
    std::stable_sort(parts.begin(), parts.end(),
                     [](const auto& a, const auto& b) { return a.begin_bytes < b.begin_bytes; });
    const bool flat_weights =
        storage->device().is_cuda() &&
        std::all_of(parts.begin(), parts.end(), [&first = parts.front()](const AliasGroup& part) {
          return module_of(*part.tensors[0]) == module_of(*first.tensors[0]);
        });
    groups.push_back(parts.front());
    for (auto part = parts.begin() + 1; part != parts.end(); ++part) {
      AliasGroup& last = groups.back();
      if (!flat_weights && part->begin_bytes >= last.end_bytes) {
        groups.push_back(*part);
        continue;
      }
      last.tensors.push_back(part->tensors[0]);
      last.begin_bytes -= last.begin_bytes % kElementAlignment;
      last.end_bytes = std::max(last.end_bytes, part->end_bytes);
    }
  }
  for (AliasGroup& aliases : groups) std::sort(aliases.tensors.begin(), aliases.tensors.end());
  std::sort(groups.begin(), groups.end(),
            [](const auto& a, const auto& b) { return a.tensors[0] < b.tensors[0]; });
  return groups;
}

}  // namespace twinmem::detail
