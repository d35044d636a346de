#include <set>
#include <string>

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <absl/container/flat_hash_map.h>

#include <twinmem/runtime/detail/engine/spilled_storages.h>
#include <twinmem/runtime/detail/model/restore.h>
#include <twinmem/runtime/detail/torch/key.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/host/disk_file.h>
#include <twinmem/stateful_tensor/detail/torch/internals.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {
namespace {

/// The arena is trimmed after this many bytes, so that the host never holds the model twice.
constexpr std::int64_t kTrimBytes = std::int64_t{4} << 20;

c10::Device choose_target(Engine& engine, c10::Device origin) {
  if (origin.is_cpu()) return origin;
  const Lock lock;
  const std::int64_t needed = engine.usage().host_bytes + engine.backend().allocated_bytes();
  if (needed <= engine.limits().capacity_bytes - engine.limits().slack_bytes) return origin;
  log(LogLevel::Warning, "the model data does not fit on ", origin.str(),
      ", so close() leaves it on the CPU");
  return c10::kCPU;
}

c10::Storage plain_copy(Engine& engine, const c10::Storage& old, c10::Device target) {
  const auto bytes = static_cast<std::int64_t>(old.nbytes());
  if (target.is_cpu() && engine.has_disk() && locate(old).engine == &engine &&
      !engine.can_spare_ram(bytes)) {
    return engine.leave_on_disk(old);
  }
  c10::Storage plain =
      target.is_cpu() ? plain_cpu_storage(bytes)
                      : at::empty({bytes}, at::TensorOptions(at::kByte).device(target)).storage();
  if (!copy_spilled(plain, old)) bytes_of(plain).copy_(bytes_of(old));
  return plain;
}

/// Empty if the storage never got values, or if they went with a file that the user has changed.
c10::Storage copy_of_values(Engine& engine, const c10::Storage& old, c10::Device target,
                            std::set<std::string>& changed_files) {
  const Managed found = locate(old);
  if (found && !found.engine->has_values(found.id)) return {};
  try {
    return plain_copy(engine, old, target);
  } catch (const DiskError&) {
    const DiskFile* file = changed_file_of(old);
    if (file == nullptr) throw;
    changed_files.insert(file->path());
    return {};
  }
}

/// Returns the bytes that were copied.
std::int64_t restore(Engine& engine, const std::vector<at::Tensor>& sharers, c10::Device target,
                     std::set<std::string>& changed_files) {
  const Lock lock;
  const c10::Storage old = sharers.front().storage();
  const auto bytes = static_cast<std::int64_t>(old.nbytes());
  const bool managed = static_cast<bool>(locate(old));
  const bool emulated = old.device().is_cpu() && engine.backend().owns(old.data_ptr());
  const bool elsewhere = old.device() != engine.backend().torch_device();
  if (!managed && !emulated && (elsewhere || old.device() == target)) return 0;
  const c10::Storage plain = copy_of_values(engine, old, target, changed_files);
  if (!plain) {
    for (const at::Tensor& tensor : sharers) {
      assign_data(tensor, at::empty_strided(tensor.sizes(), tensor.strides(),
                                            tensor.options().device(c10::kMeta)));
    }
    return 0;
  }
  if (old.device() == target) {
    // The storage stays the same object, so views and state dicts follow.
    old.set_data_ptr_noswap(plain.set_data_ptr({}));
    return bytes;
  }
  for (const at::Tensor& tensor : sharers) {
    tensor.set_data(tensor_on(plain, tensor, tensor.storage_offset() * tensor.element_size()));
  }
  return bytes;
}

}  // namespace

void restore_tensors(Engine& engine, const std::vector<at::Tensor>& tensors, c10::Device origin) {
  const c10::Device target = choose_target(engine, origin);
  absl::flat_hash_map<StorageKey, std::vector<at::Tensor>> by_storage;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.has_storage() && !tensor.is_meta() &&
        !tensor.key_set().has(c10::DispatchKey::Python)) {
      by_storage[storage_key(tensor)].push_back(tensor);
    }
  }
  std::int64_t untrimmed_bytes = 0;
  std::set<std::string> changed_files;
  for (const auto& [storage, sharers] : by_storage) {
    untrimmed_bytes += restore(engine, sharers, target, changed_files);
    for (const at::Tensor& tensor : sharers) set_key(tensor, false);
    if (untrimmed_bytes < kTrimBytes) continue;
    const Lock lock;
    engine.trim_host();
    untrimmed_bytes = 0;
  }
  for (const std::string& path : changed_files) {
    log(LogLevel::Warning, path,
        " has changed, so close() leaves the weights that were only there ",
        "on the meta device, without values");
  }
}

}  // namespace twinmem::detail
