#include <utility>

#include <twinmem/runtime/detail/activations/casts.h>
#include <twinmem/runtime/detail/model/open_runtimes.h>
#include <twinmem/runtime/detail/torch/key.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {
namespace {

/// When memory is short, copies keep this part of it, so that a weight which a loop uses again and
/// again is cast once.
constexpr std::int64_t kKeptDivisor = 64;

}  // namespace

void Casts::add(const at::Tensor& weight, const at::Tensor& copy) {
  if (by_storage_.size() > 2 * count_after_purge_ + 64) {
    absl::erase_if(by_storage_, [](const auto& entry) { return entry.second->storage.expired(); });
    std::erase_if(filled_, [](const auto& entry) { return entry.expired(); });
    count_after_purge_ = by_storage_.size();
  }
  make_room();
  const at::Tensor source = raw_alias(weight);
  set_key(source, true);
  set_key(copy, true);
  const auto cast = std::make_shared<Cast>(
      Cast{copy.storage().getWeakStorageImpl(), source, copy.scalar_type(), copy.strides().vec(),
           static_cast<std::int64_t>(copy.storage().nbytes())});
  by_storage_.insert_or_assign(storage_key(copy), cast);
  filled_.push_back(cast);
}

void Casts::make_room() {
  crowded_ = crowded_ || engine_.crowded();
  if (crowded_) shrink_to(frees_all_ ? 0 : engine_.limits().capacity_bytes / kKeptDivisor);
}

void Casts::shrink_to(std::int64_t bytes) {
  std::deque<std::weak_ptr<Cast>> staying;
  for (; !filled_.empty(); filled_.pop_back()) {
    const bool in_use = filled_.back().use_count() > 1;
    const auto cast = filled_.back().lock();
    if (!cast) continue;
    const c10::Storage storage(cast->storage.lock());
    if (!storage) continue;
    bytes -= cast->bytes;
    if (in_use || bytes >= 0) {
      staying.push_front(cast);
    } else {
      seal_storage(storage,
                   "twinmem has freed this copy that autocast made of a weight. Any op on it, such "
                   "as clone(), brings it back");
      cast->filled = false;
    }
  }
  filled_ = std::move(staying);
}

void Casts::fill(const std::shared_ptr<Cast>& cast, const c10::Storage& storage) {
  if (cast->filled) return;
  make_room();
  const WithoutModes unseen;
  const c10::Storage memory = device_storage(engine_.backend(), cast->bytes);
  tensor_on(memory, cast->type, cast->source.sizes(), cast->strides).copy_(cast->source);
  // The copy can wait for other ranks, and another thread can have filled it meanwhile.
  if (std::exchange(cast->filled, true)) return;
  unseal_storage(storage);
  storage.set_data_ptr_noswap(memory.set_data_ptr({}));
  filled_.push_back(cast);
}

std::shared_ptr<void> Casts::use(const at::Tensor& tensor) {
  if (by_storage_.empty() || !tensor.key_set().has(kKey)) return nullptr;
  const auto found = by_storage_.find(storage_key(tensor));
  if (found == by_storage_.end()) return nullptr;
  std::shared_ptr<Cast> cast = found->second;
  // Whether this rank has freed the copy must not change what it gathers.
  const auto gatherer = gatherer_of(cast->source);
  const auto whole = gatherer ? gatherer->gather(cast->source, Access::Read) : nullptr;
  fill(cast, tensor.storage());
  return cast;
}

void Casts::settle(StorageKey weight) {
  std::vector<std::shared_ptr<Cast>> due;
  for (const auto& [key, cast] : by_storage_) {
    if (weight == nullptr || storage_key(cast->source) == weight) due.push_back(cast);
  }
  for (std::shared_ptr<Cast>& entry : due) {
    const std::shared_ptr<Cast> cast = std::move(entry);
    const c10::Storage storage(cast->storage.lock());
    if (storage) fill(cast, storage);
    // They may not fit together, as when the optimizer steps inside the autocast region.
    const bool in_use = cast.use_count() > 2;
    if (storage && crowded_ && !in_use && cast->bytes > 0) {
      engine_.take_storage(storage, "a cast weight", TensorKind::Other, false);
    }
    by_storage_.erase(storage_key(cast->storage));
  }
}

}  // namespace twinmem::detail
