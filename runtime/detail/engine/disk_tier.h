#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>

#include <twinmem/placement/detail/host_planner.h>
#include <twinmem/runtime/detail/engine/accounts.h>
#include <twinmem/stateful_tensor/detail/block.h>
#include <twinmem/stateful_tensor/detail/host/disk_queue.h>

// Note [The disk]
// ~~~~~~~~~~~~~~~
// The disk is no third place. To the policy and the residency, a tensor is on the device or "on the
// host", and a clean one can be evicted without a copy. Below them, the host copy is a cache of a
// *disk copy*, which lies in the spill file or in the safetensors file that the weight came from.
// A block may have any of the three copies, and a write leaves it only one.
//
// - The arena is one pool, so that a full host never pins or unpins. To make room, `HostPlanner`
//   picks neighbours in it: first copies of what the device has too, then what is needed last.
// - Each adjustment starts reads for the next uses of the trace. A prefetch of a tensor that has
//   not been read yet is put off. Only a use waits for the disk, and it does so without the Lock.
// - A tensor that had to be spilled in the last iteration is written as soon as it leaves the
//   device, so that its memory is ready when it is needed.
// - A clean tensor that has lost its host copy is copied back when it is evicted, if the RAM holds
//   something that is needed later. The link is much faster than the disk.
// - A job starts once the streams are done with its buffer. Its result enters the books only in an
//   operation of the engine. Memory is given up only after its write has succeeded, and a job that
//   fails while nobody waits for it is simply done again on demand.
//
// A storage that is only on the disk points into a read-only mapping of the file, so its address is
// unique and the CPU can read it. A GPU cannot.
namespace twinmem::detail {

class Transfers;

/// Moves the blocks of one engine between the host and the disk. Calls need the Lock.
class DiskTier {
 public:
  /// Runs a wait, without the Lock if it can.
  using Wait = std::function<void(absl::FunctionRef<void()>)>;

  DiskTier(std::shared_ptr<DiskFile> spill, Transfers& transfers, Residency& residency,
           Accounts& accounts, Streams& streams, Wait wait);
  ~DiskTier();
  DiskTier(const DiskTier&) = delete;
  DiskTier& operator=(const DiskTier&) = delete;

  /// While the token lives, the tensor keeps its host copy.
  [[nodiscard]] std::shared_ptr<void> hold(TensorId id);

  // These may wait for the disk, and throw DiskError or HostMemoryError.
  HostArena::Lease obtain(std::int64_t bytes);
  /// Gives `block` a host copy without values, unless it has one.
  void reserve_host(Block& block);
  /// Makes the host copy valid, unless the tensor is dirty on the device. With `write`, the caller
  /// is going to change it.
  void bring_to_host(TensorId id, bool write = false);
  /// The same, for work that is no use and will come back to the tensor.
  void use_on_host(TensorId id, bool write);
  /// The disk copy is out of date.
  void forget(Block& block);
  /// Leaves an evicted tensor only on the disk.
  void spill(TensorId id);
  /// Reads a part of a tensor that is only on the disk, and leaves it there.
  void read_part(const Block& block, std::int64_t begin, char* data, std::int64_t bytes);
  /// Makes `copy` the value of a tensor. It is read now only if the host has room.
  void take_copy(TensorId id, std::shared_ptr<DiskCopy> copy);

  // These never wait.
  /// Whether a fetch would not have to wait for the disk.
  bool ready(TensorId id);
  /// Gives a tensor a host copy for a write-back ahead of need, unless that would send another one
  /// to the disk. Returns whether it has one.
  bool reserve_spare_room(TensorId id);
  void note_fetch(TensorId id) { leaving_.erase(id); }
  void note_write_back(TensorId id) { leaving_.insert(id); }
  void note_short_life(TensorId id) { planner_.note_short_life(id); }
  void before_eviction(TensorId id);
  void after_eviction(TensorId id);
  void after_adjustment();
  void end_iteration();

  [[nodiscard]] const DiskFile& spill_file() const { return *spill_; }

 private:
  /// A job, with what it needs to stay alive.
  struct Flight {
    TensorId id = 0;
    std::shared_ptr<DiskCopy> copy;
    std::shared_ptr<HostBuffer> buffer;
    std::shared_ptr<DiskJob> job;
  };

  // Jobs (disk_tier.cpp).
  void launch(const Block& block, std::shared_ptr<DiskCopy> copy,
              std::shared_ptr<HostBuffer> buffer, bool write);
  /// Returns false if the spill file has no room.
  bool start_write(Block& block);
  void write_now(Block& block);
  bool drop_spare_copies();
  /// Enters the jobs that are done in the books.
  void collect();
  void land(const Flight& flight);
  /// Waits for the job of `copy`, if it has one. Returns its error.
  std::exception_ptr finish(const DiskCopy* copy);
  void wait_for(absl::FunctionRef<void()> work);
  void copy_from_device(Block& block);

  // Making room on the host (disk_room.cpp).
  [[nodiscard]] HostHolding::State state_of(const Block& block) const;
  [[nodiscard]] std::vector<HostHolding> holdings() const;
  void give_up(TensorId id);
  HostArena::Lease obtain_by_remapping(std::int64_t bytes, HostHolding::State dearest);
  /// Null if there is no room at once. It then starts the writes that would make room, if it may.
  std::shared_ptr<HostBuffer> try_obtain(TensorId id, HostHolding::State dearest);
  void write_ahead(std::span<const HostHolding> victims);
  void read_ahead();

  std::shared_ptr<DiskFile> spill_;
  Transfers& transfers_;
  Residency& residency_;
  Accounts& accounts_;
  Streams& streams_;
  Wait wait_;
  HostPlanner planner_;
  DiskQueue queue_;
  absl::flat_hash_map<const DiskCopy*, Flight> flights_;
  std::vector<TensorId> held_;
  /// Tensors on the device that were written back ahead of their eviction.
  absl::flat_hash_set<TensorId> leaving_;
  /// Something has been on the disk alone. Until then there is nothing to plan.
  bool in_use_ = false;
  /// A job has failed in this iteration, so none is started ahead of need.
  bool failing_ = false;
};

}  // namespace twinmem::detail
