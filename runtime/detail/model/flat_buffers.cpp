#include <algorithm>

#include <twinmem/runtime/detail/engine/pins.h>
#include <twinmem/runtime/detail/model/flat_buffers.h>

namespace twinmem::detail {

std::size_t holder_count(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  // Once Python has asked for a storage, its object for it stays.
  const bool wrapped = storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr;
  return storage.use_count() - (wrapped ? 1 : 0);
}

void FlatBuffers::purge(const c10::StorageImpl* storage, Buffer& buffer) {
  absl::erase_if(buffer, [&](const auto& entry) {
    const auto alive = entry.second.tensor.lock();
    return !alive || alive->unsafe_storage().unsafeGetStorageImpl() != storage ||
           Block::of(*storage) != nullptr;
  });
}

void FlatBuffers::purge() {
  for (auto& [storage, buffer] : buffers_) purge(storage, buffer);
  absl::erase_if(buffers_, [](const auto& entry) { return entry.second.empty(); });
}

FlatBuffers::Parts FlatBuffers::add(const at::Tensor& tensor, const std::string& name,
                                    TensorKind kind) {
  const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  if (!buffers_.contains(storage)) purge();
  Buffer& buffer = buffers_[storage];
  buffer.try_emplace(tensor.unsafeGetTensorImpl(),
                     Part{decltype(Part::tensor)(tensor.getIntrusivePtr()), name, kind});
  if (buffer.size() >= holder_count(tensor)) purge(storage, buffer);
  return buffer.size() < holder_count(tensor) ? Parts{} : remove(tensor);
}

FlatBuffers::Parts FlatBuffers::remove(const at::Tensor& tensor) {
  const auto buffer = buffers_.extract(tensor.storage().unsafeGetStorageImpl());
  if (buffer.empty()) return {};
  std::vector<std::pair<NamedTensor, TensorKind>> found;
  for (const auto& [address, part] : buffer.mapped()) {
    auto alive = part.tensor.lock();
    if (alive && alive->unsafe_storage().unsafeGetStorageImpl() == buffer.key())
      found.emplace_back(NamedTensor{part.name, at::Tensor(std::move(alive))}, part.kind);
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
  const auto found = buffers_.find(tensor.storage().unsafeGetStorageImpl());
  if (found == buffers_.end() || found->second.empty()) return std::nullopt;
  return found->second.begin()->second.kind;
}

std::string FlatBuffers::any_waiting() {
  purge();
  return buffers_.empty() ? "" : buffers_.begin()->second.begin()->second.name;
}

}  // namespace twinmem::detail
