#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include <twinmem/runtime/detail/activations/forward_scope.h>
#include <twinmem/runtime/detail/engine/engine.h>

// Note [Saved activations]
// ~~~~~~~~~~~~~~~~~~~~~~~~
// The engine places a saved storage only while nothing but autograd refers to it:
//
//     op saves it | the forward still uses it | placed by the engine | backward uses it | freed
//                                             ^ taken                ^ given back
//
// So no op can reach a placed activation, and it needs no dispatch key. Code that takes raw
// pointers, on any stream, only ever sees ordinary memory.
//
// Nothing tells when the last other reference goes. The storages that still have one *wait* in a
// list, which is looked through at each save, each unpacking and each unit's start.
namespace twinmem::detail {

/// The storages that autograd has saved in one runtime's forward passes. Calls need the Lock.
class SavedActivations : public std::enable_shared_from_this<SavedActivations> {
 public:
  explicit SavedActivations(Engine& engine) : engine_(&engine) {}

  /// False until the memory that is not model data first becomes a notable part of the capacity.
  /// Until then autograd is left to itself.
  bool engaged();
  /// Null for a storage that is not worth moving, or cannot be moved.
  std::shared_ptr<SavedStorage> hold(const c10::Storage& storage, ForwardScope& scope);
  /// Has the engine place the waiting storages that nothing else refers to any more.
  void place_idle();
  /// The same when memory is short. It makes no use, so it can run inside an adjustment.
  void place_idle_unplanned();
  /// Gives all storages ordinary memory again, as far as there is room.
  void give_all_back();
  /// See `Activations::stress`.
  void place_all() { engaged_ = places_all_ = true; }
  /// Lets go of the engine.
  void leave() { engine_ = nullptr; }

 private:
  class Held;

  void restore(Held& held);
  void place_idle(bool planned);

  Engine* engine_;
  absl::flat_hash_map<StorageKey, std::weak_ptr<Held>> by_storage_;
  std::size_t count_after_purge_ = 0;
  std::vector<std::weak_ptr<Held>> waiting_;
  std::int64_t unpack_count_ = 0;
  bool engaged_ = false;
  bool places_all_ = false;
};

}  // namespace twinmem::detail
