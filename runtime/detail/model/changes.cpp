#include <twinmem/runtime/detail/model/changes.h>
#include <twinmem/runtime/detail/torch/key.h>

namespace twinmem::detail {

void Changes::watch(const at::Tensor& tensor) {
  unchanged_.insert_or_assign(storage_key(tensor),
                              Unchanged{tensor.storage().getWeakStorageImpl(), version_of(tensor)});
}

void Changes::note_write(const at::Tensor& tensor) {
  if (!unchanged_.empty()) unchanged_.erase(storage_key(tensor));
}

bool Changes::changed(const at::Tensor& tensor) const {
  const auto found = unchanged_.find(storage_key(tensor));
  return found == unchanged_.end() ||
         (!tensor.key_set().has(kKey) && version_of(tensor) != found->second.version);
}

}  // namespace twinmem::detail
