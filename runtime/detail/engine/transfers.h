#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <twinmem/placement/detail/residency.h>
#include <twinmem/runtime/detail/engine/accounts.h>
#include <twinmem/stateful_tensor/detail/block.h>

namespace twinmem::detail {

/// Owns a manager's blocks and moves them. Each move is queued first and then entered in the
/// residency and the accounts, so the three agree wherever a failure comes. Calls need the Lock.
class Transfers {
 public:
  Transfers(BlockHome home, Residency& residency, Accounts& accounts)
      : home_(std::move(home)), residency_(residency), accounts_(accounts) {}

  /// Null while the tensor has no payload.
  [[nodiscard]] Block* block(TensorId id) const {
    return id < std::ssize(blocks_) ? blocks_[id].get() : nullptr;
  }
  [[nodiscard]] std::unique_ptr<Block> new_block(TensorId id, std::int64_t bytes) const {
    return std::make_unique<Block>(home_, id, bytes);
  }
  /// Makes `block` the payload of its tensor, in place of any other.
  void install(std::unique_ptr<Block> block, Place place);
  void remove(TensorId id);

  void fetch(TensorId id);
  void write_back(TensorId id);
  /// Evicts all of `ids`, or none if the host has no room for them.
  void evict(std::span<const TensorId> ids);
  /// Makes the host copies of `ids` valid, and leaves the device copies where they are.
  void replicate(std::span<const TensorId> ids);
  /// Gives `block` a host copy. If the host is full, clean tensors on the device give theirs up.
  void reserve_host(Block& block, std::span<const TensorId> except = {});
  /// Makes every tensor on the device the only copy. Returns whether that freed host memory.
  bool release_replicas(std::span<const TensorId> except = {});

  [[nodiscard]] HostArena& arena() const { return *home_.arena; }
  /// The arena's memory returns to the system once no storage points into it.
  void let_arena_go() { home_.arena = std::make_shared<HostArena>(home_.device, 0); }
  void note_levels() { accounts_.note_levels(residency_.device_bytes(), arena().mapped_bytes()); }
  void start_iteration();

  /// Tells of a write that was not announced. It is asked before a clean tensor is dropped.
  std::function<bool(TensorId)> written_unannounced;

 private:
  BlockHome home_;
  Residency& residency_;
  Accounts& accounts_;
  std::vector<std::unique_ptr<Block>> blocks_;
};

}  // namespace twinmem::detail
