#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <twinmem/placement/detail/residency.h>
#include <twinmem/runtime/detail/engine/accounts.h>
#include <twinmem/runtime/detail/engine/disk_tier.h>
#include <twinmem/stateful_tensor/detail/block.h>

namespace twinmem::detail {

/// Owns a manager's blocks and moves them. Each move is queued first and then entered in the
/// residency and the accounts, so the three agree wherever a failure comes. Calls need the Lock.
class Transfers {
 public:
  /// `written_unannounced` is asked about each clean tensor before its host copy is relied on.
  Transfers(BlockHome home, Residency& residency, Accounts& accounts,
            std::function<bool(TensorId)> written_unannounced)
      : home_(std::move(home)),
        residency_(residency),
        accounts_(accounts),
        written_unannounced_(std::move(written_unannounced)) {}

  /// Null while the tensor has no payload.
  [[nodiscard]] Block* block(TensorId id) const {
    return id < std::ssize(payloads_) ? payloads_[id].block.get() : nullptr;
  }
  /// Whether tensors without the dispatch key share its storage. It then always counts as written.
  [[nodiscard]] bool exposed(TensorId id) const { return payloads_[id].exposed; }
  /// Whether prefetching it would hold up later copies. See `Engine::postpone_prefetch`.
  [[nodiscard]] bool postponed(TensorId id) const { return payloads_[id].postponed; }
  void set_postponed(TensorId id, bool postponed) { payloads_[id].postponed = postponed; }
  [[nodiscard]] std::unique_ptr<Block> new_block(TensorId id, std::int64_t bytes) const {
    return std::make_unique<Block>(home_, id, bytes);
  }
  /// Makes `block` the payload of its tensor, in place of any other.
  void install(std::unique_ptr<Block> block, Place place, bool exposed = false);
  void remove(TensorId id);
  /// The same, but its storages are left without memory.
  void discard(TensorId id);

  void fetch(TensorId id);
  void write_back(TensorId id);
  /// Evicts all of `ids`, or none if the host has no room for them. Before it gives up, it drops
  /// all kept results, whether or not they are among `ids`. With a disk, they go one at a time.
  void evict(std::span<const TensorId> ids);
  /// Makes the host copies of `ids` valid, and leaves the device copies where they are.
  void replicate(std::span<const TensorId> ids);
  /// Gives `block` a host copy. If the host is full, clean tensors on the device give theirs up.
  void reserve_host(Block& block, std::span<const TensorId> except = {});
  /// Makes every tensor on the device the only copy. Returns whether that freed host memory.
  bool release_replicas(std::span<const TensorId> except = {});

  /// Puts a disk below the host. Call it first. For `seals_spilled`, see `BlockHome`.
  void open_disk(std::shared_ptr<DiskFile> spill, DiskTier::Wait wait, bool seals_spilled);
  void close_disk() { disk_.reset(); }
  /// Null if there is none.
  [[nodiscard]] DiskTier* disk() const { return disk_.get(); }
  /// Makes sure that a tensor which is not dirty has its host copy, for as long as the token lives.
  /// With `write`, the caller is going to change that.
  std::shared_ptr<void> use_on_host(TensorId id, bool write);
  [[nodiscard]] bool written_unannounced(TensorId id) const { return written_unannounced_(id); }

  [[nodiscard]] HostArena& arena() const { return *home_.arena; }
  /// Gives up the arena, whose memory returns to the system once no storage points into it.
  void let_arena_go() { home_.arena = std::make_shared<HostArena>(home_.device, 0); }
  void note_levels() {
    accounts_.note_levels(residency_.model_data().device_bytes, residency_.activations().bytes(),
                          arena().mapped_bytes());
  }
  void start_iteration();

 private:
  void reserve_for_dirty(std::span<const TensorId> ids);
  bool drop_kept_results();

  struct Payload {
    std::unique_ptr<Block> block;
    bool exposed = false;
    bool postponed = false;
  };

  BlockHome home_;
  Residency& residency_;
  Accounts& accounts_;
  std::function<bool(TensorId)> written_unannounced_;
  std::vector<Payload> payloads_;
  std::unique_ptr<DiskTier> disk_;
};

}  // namespace twinmem::detail
