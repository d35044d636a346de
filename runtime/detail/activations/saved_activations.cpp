#include <utility>

#include <twinmem/runtime/detail/activations/saved_activations.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem::detail {
namespace {

/// What is saved before this part of the capacity is taken stays on the device, in one pass.
constexpr std::int64_t kEngagingDivisor = 64;
/// Neighbouring nodes often save the same storage. So one that backward has used stays where it is
/// for this many more unpackings.
constexpr std::int64_t kRestingUnpacks = 8;

}  // namespace

/// One storage. All saved tensors on it share this, so it holds their only reference.
class SavedActivations::Held final : public SavedStorage,
                                     public std::enable_shared_from_this<Held> {
 public:
  Held(std::weak_ptr<SavedActivations> owner, c10::Storage storage, std::string name)
      : storage(std::move(storage)), name(std::move(name)), owner_(std::move(owner)) {}

  c10::Storage restore() override {
    if (in_forked_child()) return storage;
    const Lock lock;
    // This reference keeps the storage from being taken again.
    c10::Storage used = storage;
    if (const auto owner = owner_.lock()) owner->restore(*this);
    return used;
  }

  c10::Storage storage;
  std::string name;
  /// The stream that it was last used on. Only that stream can tell when the use has ended.
  const void* stream = nullptr;
  bool waiting = true;
  std::int64_t rests_until = 0;

 private:
  std::weak_ptr<SavedActivations> owner_;
};

bool SavedActivations::engaged() {
  if (engine_ == nullptr) return false;
  engaged_ = engaged_ || engine_->recent_non_model_bytes() >
                             engine_->limits().capacity_bytes / kEngagingDivisor;
  return engaged_;
}

std::shared_ptr<SavedStorage> SavedActivations::hold(const c10::Storage& storage,
                                                     ForwardScope& scope) {
  place_idle();
  if (const auto known = by_storage_.find(storage_key(storage)); known != by_storage_.end()) {
    if (auto held = known->second.lock()) return held;
  }
  std::string name = scope.name_for("activation", scope.saved_count++);
  if (engine_ == nullptr || !engine_->can_place(storage)) return nullptr;
  const auto bytes = static_cast<std::int64_t>(storage.nbytes());
  if (!places_all_ && !engine_->worth_placing(bytes, name)) return nullptr;
  if (by_storage_.size() > 2 * count_after_purge_ + 64) {
    absl::erase_if(by_storage_, [](const auto& entry) { return entry.second.expired(); });
    count_after_purge_ = by_storage_.size();
  }
  auto held = std::make_shared<Held>(weak_from_this(), storage, std::move(name));
  held->stream = engine_->backend().current_stream();
  by_storage_[storage_key(storage)] = held;
  waiting_.push_back(held);
  return held;
}

void SavedActivations::place_idle() {
  if (engine_ != nullptr) engine_->await_turn();
  place_idle(true);
}

void SavedActivations::place_idle_unplanned() {
  place_idle(false);
}

void SavedActivations::place_idle(bool planned) {
  if (engine_ == nullptr) return;
  // Placing one can ask for memory and so come back here, so the list is settled first.
  std::vector<std::shared_ptr<Held>> idle;
  const void* stream = engine_->backend().current_stream();
  std::erase_if(waiting_, [&](const std::weak_ptr<Held>& entry) {
    auto held = entry.lock();
    if (!held) return true;
    const bool rests = planned && held->rests_until > unpack_count_;
    if (rests || holder_count(held->storage) > 1 || held->stream != stream) return false;
    held->waiting = false;
    idle.push_back(std::move(held));
    return true;
  });
  for (const auto& held : idle) {
    engine_->take_activation(held->storage, {.name = held->name, .is_use = planned});
  }
}

void SavedActivations::restore(Held& held) {
  ++unpack_count_;
  place_idle();
  if (engine_ == nullptr) return;
  engine_->give_back(held.storage);
  held.stream = engine_->backend().current_stream();
  held.rests_until = unpack_count_ + kRestingUnpacks;
  if (!std::exchange(held.waiting, true)) waiting_.push_back(held.weak_from_this());
}

void SavedActivations::give_all_back() {
  waiting_.clear();
  try {
    for (const auto& [key, entry] : std::exchange(by_storage_, {})) {
      if (const auto held = entry.lock()) engine_->give_back(held->storage);
    }
  } catch (const Error& error) {
    log(LogLevel::Info, "some saved activations stay in host memory: ", error.what());
  }
}

}  // namespace twinmem::detail
