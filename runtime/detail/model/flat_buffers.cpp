#include <algorithm>

#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/runtime/detail/model/flat_buffers.h>

namespace twinmem::detail {

void FlatBuffers::purge(StorageKey storage, Buffer& buffer) {
  absl::erase_if(buffer, [&](const auto& entry) {
    const at::Tensor part = strong_tensor(entry.second.tensor);
    return storage_key(part) != storage || locate(part);
  });
}

void FlatBuffers::purge() {
  for (auto& [storage, buffer] : buffers_) purge(storage, buffer);
  absl::erase_if(buffers_, [](const auto& entry) { return entry.second.empty(); });
}

FlatBuffers::Parts FlatBuffers::add(const at::Tensor& tensor, const std::string& name,
                                    TensorKind kind) {
  StorageKey storage = storage_key(tensor);
  if (!buffers_.contains(storage)) purge();
  Buffer& buffer = buffers_[storage];
  buffer.try_emplace(key_of(tensor), Part{weak_tensor(tensor), name, kind});
  if (buffer.size() >= holder_count(tensor)) purge(storage, buffer);
  return buffer.size() < holder_count(tensor) ? Parts{} : remove(tensor);
}

FlatBuffers::Parts FlatBuffers::remove(const at::Tensor& tensor) {
  const auto buffer = buffers_.extract(storage_key(tensor));
  if (buffer.empty()) return {};
  std::vector<std::pair<NamedTensor, TensorKind>> found;
  for (const auto& [address, part] : buffer.mapped()) {
    const at::Tensor alive = strong_tensor(part.tensor);
    if (storage_key(alive) == buffer.key())
      found.emplace_back(NamedTensor{part.name, alive}, part.kind);
  }
  // The order decides the ids, which must not depend on addresses.
  std::sort(found.begin(), found.end(),
            [](const auto& a, const auto& b) { return a.first.name < b.first.name; });
  Parts parts;
  for (auto& [named, part_kind] : found) {
    parts.tensors.push_back(std::move(named));
    parts.kinds.push_back(part_kind);
  }
  return parts;
}

std::optional<TensorKind> FlatBuffers::kind_beside(const at::Tensor& tensor) const {
  const auto found = buffers_.find(storage_key(tensor));
  if (found == buffers_.end() || found->second.empty()) return std::nullopt;
  return found->second.begin()->second.kind;
}

std::string FlatBuffers::any_waiting() {
  purge();
  return buffers_.empty() ? "" : buffers_.begin()->second.begin()->second.name;
}

}  // namespace twinmem::detail
