#include <algorithm>

#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/runtime/detail/engine/spilled_storages.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {
namespace {

const DiskCopy* shown_copy(const c10::Storage& storage) {
  const Managed found = locate(storage);
  return found ? found.engine->shown_disk_copy(found.id) : nullptr;
}

void exchange_slice(const c10::Storage& storage, std::int64_t begin, const at::Tensor& staged,
                    bool write) {
  const Lock lock;
  if (const Managed found = locate(storage)) {
    found.engine->exchange(storage, begin, staged, write);
    return;
  }
  const at::Tensor there = bytes_of(storage, begin, begin + staged.numel());
  (write ? there : staged).copy_(write ? staged : there);
}

}  // namespace

bool check_spilled(const c10::Storage& storage) {
  // A data loader's workers inherit the patches, and use them for their own storages.
  if (in_forked_child()) return false;
  const Lock lock;
  const DiskCopy* copy = shown_copy(storage);
  if (copy != nullptr) copy->file().check_unchanged();
  return copy != nullptr;
}

const DiskFile* changed_file_of(const c10::Storage& storage) {
  const Managed found = locate(storage);
  const DiskFile* file = found ? found.engine->own_file(found.id) : nullptr;
  return file != nullptr && file->changed() ? file : nullptr;
}

bool copy_spilled(const c10::Storage& target, const c10::Storage& source) {
  if (in_forked_child()) return false;
  {
    const Lock lock;
    const Managed written = locate(target);
    if (target.nbytes() != source.nbytes() ||
        (shown_copy(source) == nullptr && !(written && written.engine->has_disk()))) {
      return false;
    }
  }
  const auto bytes = static_cast<std::int64_t>(source.nbytes());
  const c10::Storage slice = plain_cpu_storage(std::min(bytes, kDiskPieceBytes));
  for (std::int64_t begin = 0; begin < bytes; begin += kDiskPieceBytes) {
    const at::Tensor staged = bytes_of(slice, 0, std::min(kDiskPieceBytes, bytes - begin));
    exchange_slice(source, begin, staged, false);
    exchange_slice(target, begin, staged, true);
  }
  return true;
}

}  // namespace twinmem::detail
