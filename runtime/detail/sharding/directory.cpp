#include <twinmem/runtime/detail/sharding/directory.h>
#include <twinmem/runtime/detail/sharding/weights.h>

namespace twinmem::detail {

void Directory::add_whole(ShardedWeight& weight) {
  wholes_.emplace(storage_key(weight.whole),
                  Entry{&weight, weight.whole.storage().getWeakStorageImpl()});
}

void Directory::add_gradient(ShardedWeight& weight, const at::Tensor& share) {
  if (gradients_.size() > 4 * wholes_.size()) {
    absl::erase_if(gradients_, [](const auto& entry) { return entry.second.storage.expired(); });
  }
  gradients_.emplace(storage_key(share), Entry{&weight, share.storage().getWeakStorageImpl()});
}

ShardedWeight* Directory::find(const Entries& entries, const at::Tensor& tensor) {
  const auto found = entries.find(storage_key(tensor));
  return found != entries.end() ? found->second.weight : nullptr;
}

ShardedWeight* Directory::whole_of(const at::Tensor& tensor) const {
  return find(wholes_, tensor);
}

ShardedWeight* Directory::gradient_of(const at::Tensor& tensor) const {
  return find(gradients_, tensor);
}

}  // namespace twinmem::detail
