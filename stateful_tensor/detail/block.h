#pragma once

#include <cstdint>
#include <memory>

#include <absl/container/inlined_vector.h>

#include <twinmem/stateful_tensor/detail/host/arena.h>
#include <twinmem/stateful_tensor/detail/host/disk_file.h>
#include <twinmem/stateful_tensor/detail/torch/internals.h>
#include <twinmem/stateful_tensor/tensor_state.h>

namespace twinmem::detail {

class Block;
struct Binding;

class BlockOwner {
 public:
  virtual ~BlockOwner() = default;
  /// The last storage of `block` has died. The owner may destroy the block.
  virtual void block_emptied(Block& block) = 0;
  /// `block` has queued a copy to the device of what the CPU wrote.
  virtual void block_reloaded(Block& block) = 0;
};

/// What the blocks of one manager share.
struct BlockHome {
  BlockOwner* owner = nullptr;
  std::shared_ptr<DeviceState> device;
  std::shared_ptr<HostArena> arena;
  /// Times the waits of the compute stream.
  Stopwatch* stalls = nullptr;
  /// No op on its storages is seen, so one that is only on the disk must refuse all access.
  bool seals_spilled = false;
};

/// Bytes that move as one: a device copy, a host copy or both, and the storages that point at them.
///
/// A storage keeps its StorageImpl for life, and a move swaps the pointer inside it. It always
/// points at a copy that is valid in the order of the compute stream: the host copy until that
/// stream has waited for a fetch, and the device copy until it has waited for a write-back. The GPU
/// can address the host copy, so a read that nobody announced is slow but right.
///
/// Where the host has a disk below it, a block may also have a copy there. See Note [The disk].
///
/// A block only moves bytes. Its owner decides, and knows which copy is newer. Calls need the Lock.
class Block {
 public:
  Block(const BlockHome& home, TensorId id, std::int64_t bytes)
      : home_(home), id_(id), bytes_(bytes) {}
  /// Storages that are still alive take the memory with them, wherever it is.
  ~Block();
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  /// The block that `storage` points into, or null.
  static Block* of(const c10::Storage& storage);

  [[nodiscard]] BlockOwner* owner() const { return home_.owner; }
  [[nodiscard]] TensorId id() const { return id_; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  [[nodiscard]] bool on_device() const { return device_.bytes > 0; }
  [[nodiscard]] bool has_host_copy() const { return host_ != nullptr; }
  [[nodiscard]] bool borrows() const { return static_cast<bool>(borrowed_); }

  // Giving the block its first copy, on the device or on the host.
  void take_device_memory(c10::DataPtr data);
  /// The caller's pageable memory serves as the host copy until the first fetch.
  void borrow_host_memory(c10::DataPtr data) { borrowed_ = std::move(data); }
  /// Gets a pinned host copy, without values, unless there is one. Throws HostMemoryError.
  void reserve_host();
  /// See `HostArena::would_crowd`.
  [[nodiscard]] bool host_copy_would_crowd() const {
    return !host_ && home_.arena->would_crowd(bytes_, host_fit_);
  }

  /// The next block in its place may have another size. See `HostArena::Fit`.
  void expect_varying_sizes() { host_fit_ = HostArena::Fit::Loose; }

  // Storages.
  /// Gives the device copy to the block's only storage, as ordinary memory. The block then has
  /// none.
  void give_memory_to(const c10::Storage& storage);
  c10::Storage make_storage(std::int64_t offset, std::int64_t bytes);
  /// Points an existing storage here, and returns what it held.
  c10::DataPtr bind(const c10::Storage& storage, std::int64_t offset);
  /// Moves the storages of `other`, whose values the caller has copied, to `offset` in this block.
  void take_storages(Block& other, std::int64_t offset);
  [[nodiscard]] absl::InlinedVector<StorageKey, 1> storages() const;

  // Moves.
  void fetch();
  /// Makes the device copy usable on the compute stream. A write gives the host copy up.
  void prepare(bool write);
  void write_back();
  /// Gives the device copy up. The host copy must be valid, or become so by a queued write-back.
  void drop();
  /// Waits until the CPU may use the host copy, and returns it.
  char* host_data();
  /// The host copy as CPU memory that stays allocated for as long as the result lives.
  c10::Storage host_storage();
  /// What the storages point at now.
  [[nodiscard]] char* visible_data() const;

  // The disk below the host.
  /// It may still be being written.
  [[nodiscard]] const std::shared_ptr<DiskCopy>& disk_copy() const { return disk_; }
  void set_disk_copy(std::shared_ptr<DiskCopy> copy);
  [[nodiscard]] bool only_on_disk() const { return disk_ && !host_ && !on_device(); }
  /// Whether the storages point at the device copy.
  [[nodiscard]] bool shows_device() const { return device_visible_; }
  [[nodiscard]] const std::shared_ptr<HostBuffer>& host_buffer() const { return host_; }
  void take_host_buffer(std::shared_ptr<HostBuffer> buffer);
  /// It waits for nothing, so the buffer's next owner must follow its fences.
  void drop_host_copy();
  /// If the storage outlived its block while it was only on the disk, gives it ordinary memory.
  static void revive(const c10::Storage& storage);

  // Work on the host copy, which must be valid or become so by a queued write-back.
  /// Where the host copy has the byte that a storage shows at `visible`.
  [[nodiscard]] char* host_address(const void* visible) const;
  /// Holds the CPU stream until it may use the host copy.
  void before_cpu_work(bool write);
  /// After a write, the device copy is out of date until `reload`.
  void after_cpu_work(Fence done, bool write);
  /// Starts to bring the device copy up to date, if need be. `prepare` does it otherwise.
  void reload();
  /// Copies between a part of the host copy and the caller's device memory. The block must not be
  /// on the device.
  Fence copy_part(Stream stream, char* host_part, void* device_part, std::int64_t bytes);

 private:
  friend Binding;
  void point_storages();
  void wait_for_copies();

  const BlockHome& home_;
  TensorId id_;
  bool device_visible_ = false;
  bool device_outdated_ = false;
  HostArena::Fit host_fit_ = HostArena::Fit::Exact;
  std::int64_t bytes_;
  DeviceMemory device_;
  Fence arriving_;
  Fence leaving_;
  std::shared_ptr<HostBuffer> host_;
  std::shared_ptr<DiskCopy> disk_;
  c10::DataPtr borrowed_;
  absl::InlinedVector<Binding*, 1> bindings_;
};

/// Memory at `data` that keeps `owner` alive.
template <typename Owner>
c10::DataPtr data_kept_by(Owner owner, void* data, c10::Device device) {
  return {data, new Owner(std::move(owner)), [](void* kept) { delete static_cast<Owner*>(kept); },
          device};
}

}  // namespace twinmem::detail
