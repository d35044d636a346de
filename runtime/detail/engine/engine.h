#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>

#include <twinmem/placement/detail/keeping.h>
#include <twinmem/placement/detail/planner.h>
#include <twinmem/runtime/detail/engine/clients.h>
#include <twinmem/runtime/detail/engine/transfers.h>
#include <twinmem/runtime/detail/engine/turn.h>
#include <twinmem/runtime/manager.h>
#include <twinmem/tracer/detail/collector.h>
#include <twinmem/tracer/detail/period_timer.h>

namespace twinmem::detail {

class Engine;

struct Request {
  TensorId id = 0;
  Access access = Access::Read;
};

/// A part of an upper layer that an engine consults. It is called with the Lock held.
class EngineClient {
 public:
  virtual ~EngineClient() = default;
  /// These tensors are about to be read or written. The client may use the engine.
  virtual void before_use(Engine& /*engine*/, std::span<const Request> /*requests*/) {}
  /// Nothing else makes room, so the client gives up the pins that it can do without.
  virtual void release_spare_pins() {}
  /// Whether a tensor was written outside any use. It is asked before a clean tensor is evicted.
  virtual bool written_unannounced(TensorId /*id*/) { return false; }
  /// More to say about an allocation that has failed, with its leading full stop. Else empty.
  [[nodiscard]] virtual std::string advise(const Engine& /*engine*/,
                                           std::int64_t /*asked_bytes*/) const {
    return "";
  }
};

/// Which engine manages a storage, and under which id. Several storages have one id if they are in
/// a pack. It is good for as long as the Lock is held.
struct Managed {
  Engine* engine = nullptr;
  TensorId id = -1;

  explicit operator bool() const { return engine != nullptr; }
  [[nodiscard]] const Residency::Entry& entry() const;
};

/// The result is false for memory that no engine manages. Needs the Lock.
Managed locate(const c10::Storage& storage);
inline Managed locate(const at::Tensor& tensor) {
  return locate(storage_of(tensor));
}

/// An engine's model data at one moment.
struct Usage {
  /// All of it that is on the device.
  std::int64_t device_bytes = 0;
  /// The part of that which is in use.
  std::int64_t pinned_bytes = 0;
  /// The part of that which never leaves, such as the model's buffers.
  std::int64_t fixed_bytes = 0;
  /// What is only on the host.
  std::int64_t host_bytes = 0;
};

/// Model data that is about to be made.
struct Growth {
  std::int64_t bytes = 0;
  std::int64_t tensor_count = 0;
  std::int64_t largest_bytes = 0;
  /// RAM that the caller gives up for it.
  std::int64_t freed_host_bytes = 0;
  /// The part of all model data that is read from its own files, and so needs no room on a disk.
  std::int64_t stored_bytes = 0;
};

struct NewActivation {
  std::string name;
  /// Above zero for a kept result, which the engine may drop. Its storage then has no memory.
  double saves_seconds = 0;
  /// Whether taking it enters the compute list, and adjusts.
  bool is_use = true;
};

/// A tensor that work on the CPU reads or writes.
struct HostAccess {
  at::Tensor tensor;
  bool write = false;
};

/// Places the tensors of one manager: it takes uses, has the planner decide, and carries the
/// decisions out. Only the engine changes blocks, keeps the books and counts moves. Each operation
/// checks first, then moves, then counts, so one that throws has lost nothing. Calls need the Lock.
///
/// A tensor's *payload* is the block that holds its bytes. An id outlives its payloads.
class Engine final : public BlockOwner,
                     public Reclaimer,
                     public std::enable_shared_from_this<Engine> {
 public:
  /// Who ends the life of a payload.
  enum class Payloads : std::uint8_t {
    /// It goes with its last storage, and small ones may be put into packs.
    FollowStorages,
    /// It stays until `remove`.
    Explicit
  };

  /// The engine may be dropped from any thread.
  static std::shared_ptr<Engine> create(const Device& device,
                                        std::shared_ptr<PlacementPolicy> policy,
                                        const Limits& limits, Payloads payloads);
  ~Engine() override;

  // The engine's life, and its callers (engine.cpp).

  void add_client(const std::shared_ptr<EngineClient>& client) { clients_.add(client); }
  /// Waits for the caller's turn. Throws if the caller may not change anything, because it is the
  /// policy or a forked process.
  void check_callable(const char* operation) const;
  /// Gives up the Lock for as long as another thread is in `wait_unlocked`. Returns whether it did.
  bool await_turn() const;
  /// Runs `wait` without the Lock, even in the middle of an operation. See `Turn`.
  void wait_unlocked(absl::FunctionRef<void()> wait);
  /// The same, and no other thread can evict either, not even for an allocation of its own.
  void run_undisturbed(absl::FunctionRef<void()> work);
  /// Says that an outermost module is called, or that an optimizer's step begins.
  void begin_call(PassKind kind, std::string_view module = "");
  /// Says that the next use is the first since a backward, and belongs to no forward.
  void end_backward();
  /// Says that this iteration differs from those before it for good, so their traces are of no use.
  void forget_traces() { residency_.foresight().invalidate(); }
  void note_cpu_share(double share) { accounts_.note_cpu_share(share); }
  void end_iteration();
  /// Lets a trace from an earlier run stand in for the warm-up. `source` is for messages.
  void follow_saved_trace(const Trace& saved, const std::string& source);
  /// Gives the allocator's cap back.
  void lift_cap() { cap_.reset(); }
  /// Stops managing. Storages keep the memory that they point at.
  void shut_down();

  // Making and ending payloads (payloads.cpp). Unless one says so, it is not a use: it does not
  // enter the compute list, and only the hard limits make it evict.

  /// A new id, without a payload.
  TensorId add_tensor(const std::string& name, TensorKind kind);
  /// Manages a storage on the device where it is. With `is_new`, the iteration has just made it,
  /// and that is a use. Otherwise the storage is *exposed* if other tensors share it: they lack the
  /// dispatch key, so a write may come at any time.
  void take_storage(const c10::Storage& storage, const std::string& name, TensorKind kind,
                    bool is_new);
  /// A managed storage with a copy of `values`, which are bytes. They are on the meta device if
  /// there are none yet. The copy is on the host, unless the values are on a GPU that has room,
  /// or the host is full.
  c10::Storage make_copy(const std::string& name, TensorKind kind, const at::Tensor& values);
  c10::Storage make_zeros(const std::string& name, TensorKind kind, std::int64_t bytes,
                          Place place);
  /// A payload on the device with no values and no storage. It is a use, and stays pinned until the
  /// caller unpins it.
  TensorId make_pinned(const std::string& name, TensorKind kind, std::int64_t bytes);
  /// Makes the memory of `values` the payload of `id`, without taking their storage over.
  void borrow(TensorId id, const at::Tensor& values);
  /// A new storage on all of a payload.
  c10::Storage make_storage(TensorId id);
  /// Points an existing storage into a payload.
  void bind_storage(TensorId id, const c10::Storage& storage, std::int64_t offset_bytes);
  /// Ends a payload. Storages that are still alive take its memory with them.
  void remove(TensorId id);
  /// Ends a payload and frees its memory at once. Its storages are left without any.
  void discard(TensorId id);
  /// Counts device memory that the caller has allocated and that never leaves.
  void add_fixed_bytes(std::int64_t bytes);
  /// Returns free pinned memory to the system.
  void trim_host();
  /// While the token lives, host memory may pass host_limit. Drop it under the Lock.
  [[nodiscard]] std::shared_ptr<void> overdraw_host();
  /// The text that ends each HostMemoryError.
  void set_host_advice(std::string advice) { transfers_.arena().set_advice(std::move(advice)); }

  // Activations (activations.cpp). They count against the capacity, but are no model data.

  /// Returns whether the policy places activations. If not, none may be taken.
  bool start_placing_activations();
  /// Whether `storage` has ordinary device memory.
  [[nodiscard]] bool can_place(const c10::Storage& storage) const;
  /// Whether an activation of this size and name is worth its place in the trace.
  [[nodiscard]] bool worth_placing(std::int64_t bytes, const std::string& name) const;
  /// Manages a storage that nothing can use until `give_back`. If memory is short, it may not.
  void take_activation(const c10::Storage& storage, const NewActivation& activation);
  /// If `storage` is an activation, this is its use: it gets ordinary device memory again.
  void give_back(const c10::Storage& storage);
  void count_kept(std::int64_t bytes) { accounts_.count_kept(bytes); }
  void note_recomputation() { residency_.note_recomputation(); }
  /// Says that the model data is going to grow, so that no result is kept in its room.
  void expect_growth(std::int64_t bytes);
  /// The room for kept results, by the peaks so far. It leaves the host's part at zero.
  [[nodiscard]] KeepingRoom keeping_room() const;
  /// Whether all that exists now, wherever it is, would take most of the device.
  [[nodiscard]] bool crowded() const;
  /// The peak of all but model data since the layout last changed.
  [[nodiscard]] std::int64_t recent_non_model_bytes() const { return collector_.peak_so_far(); }

  // Uses and moves (uses.cpp).

  /// Tells the clients of a use, pins its tensors and adjusts. If that fails, none stays pinned.
  void acquire(std::span<const Request> requests);
  /// Only tells the clients. It is for an access that bypasses the device, or may come with no op.
  void announce(Request request);
  /// Pins a tensor. It is usable after the next `adjust`.
  void pin(Request request);
  void unpin(TensorId id);
  /// Evicts and fetches, so that all pinned tensors are usable on the compute stream.
  void adjust();
  /// Moves a tensor whatever the policy would say.
  void move(TensorId id, Place place);
  /// Evicts every tensor that is not pinned.
  void evict_all();
  /// Queues a copy to the host unless the copy there is valid. The tensor stays on the device.
  void write_back(TensorId id);
  /// Orders the compute stream after the copies of a tensor on the device, outside an adjustment.
  void prepare(TensorId id, bool write);
  /// The open or the last use of a tensor writes it after all.
  void mark_written(TensorId id);
  /// A kernel has written a tensor through a raw pointer, during a use that was only to read it.
  void note_raw_write(TensorId id);
  /// Throws StateError, which names `what`, while a CUDA graph is being captured.
  void refuse_capture(const std::string& what) const;

  // Reaching bytes where they are (direct_access.cpp). None of this is a use.

  /// The address of a pinned tensor.
  [[nodiscard]] void* address(TensorId id) const;
  /// The host copy of an evicted tensor as CPU memory. It is null while the payload is borrowed.
  c10::Storage host_storage(TensorId id);
  /// Copies between `staged`, which are bytes on the CPU, and a managed storage from its byte
  /// `begin` on. With `write`, the storage is the target.
  void exchange(const c10::Storage& storage, std::int64_t begin, const at::Tensor& staged,
                bool write);
  /// `target.copy_(source)` for tensors that the engine does not place, counted as a move to `to`.
  void copy_across(Place to, TensorKind kind, const at::Tensor& target, const at::Tensor& source);
  /// Queues a copy between the caller's device memory and a part of an evicted tensor.
  Fence copy_slice(Place to, const at::Tensor& evicted, std::int64_t offset_bytes,
                   void* device_data, std::int64_t bytes);
  /// Queues a copy of a small tensor on the device into pinned memory, for `work_on_host`.
  HostArena::Lease copy_to_host(const at::Tensor& bytes);
  /// Queues `work` on the CPU stream. It gets the address of each tensor's host copy, and may read
  /// `input`. It must not throw. The device copy of a written tensor is stale until `reload`.
  Fence work_on_host(std::span<const HostAccess> accesses, HostBuffer& input,
                     std::function<void(std::span<void* const>)> work);
  /// Keeps a tensor from being prefetched until `reload`. Work on the CPU is still queued for it,
  /// so its copy would hold up every later copy to the device.
  void postpone_prefetch(TensorId id);
  /// Starts to bring a stale device copy up to date. The next use would do it otherwise.
  void reload(TensorId id);
  /// Holds the compute stream until `fence`, and counts that as a stall.
  void wait(Fence fence);

  // The disk below the host (disk.cpp). See Note [The disk].

  [[nodiscard]] bool has_disk() const { return transfers_.disk() != nullptr; }
  /// Makes bytes in a file the value of a managed storage, if the storage is a payload of that size
  /// and is not in use. It needs a disk.
  bool take_disk_copy(const c10::Storage& storage, std::shared_ptr<DiskCopy> copy);
  /// The disk copy that a tensor's storages point into, or null.
  [[nodiscard]] const DiskCopy* shown_disk_copy(TensorId id) const;
  /// Makes a tensor that is always freed soon the last to go to the disk, if there is one.
  void expect_short_life(TensorId id) {
    if (has_disk()) transfers_.disk()->note_short_life(id);
  }
  /// The file of the user's that has a tensor's values, or null.
  [[nodiscard]] const DiskFile* own_file(TensorId id) const;
  /// For a caller that is going to write all of a tensor. If that is only on the disk, it gets a
  /// host copy without values in place of a read.
  void forget_disk_values(TensorId id);
  /// False for a tensor that came from the meta device and has not been written yet.
  [[nodiscard]] bool has_values(TensorId id) const {
    return transfers_.block(id)->visible_data() != nullptr;
  }
  /// Whether the machine can spare `bytes` of RAM and keep a margin.
  [[nodiscard]] bool can_spare_ram(std::int64_t bytes) const {
    return bytes <= transfers_.arena().spare_bytes();
  }
  /// CPU memory with the values of a managed storage, which is a mapping of the file and so takes
  /// no RAM until it is written. It needs a disk.
  c10::Storage leave_on_disk(const c10::Storage& storage);
  /// `run_undisturbed`, for work that reads these tensors on the device or the host.
  void read_in_place(std::span<const Request> requests, absl::FunctionRef<void()> work);

  // Questions.

  [[nodiscard]] const Residency::Entry& entry(TensorId id) const { return residency_.entry(id); }
  [[nodiscard]] const std::string& name(TensorId id) const { return residency_.name(id); }
  /// See `take_storage`.
  [[nodiscard]] bool exposed(TensorId id) const { return transfers_.exposed(id); }
  [[nodiscard]] absl::InlinedVector<StorageKey, 1> storages(TensorId id) const;
  /// Whether `requests` fit the hard limits beside what is pinned.
  [[nodiscard]] bool fits(std::span<const Request> requests) const;
  /// The most that one use can pin now, by the hard limits.
  [[nodiscard]] std::int64_t pinnable_bytes() const;
  /// Throws OutOfMemoryError unless the limits allow `bytes` on the device at once. The message
  /// reads "<limit> is ..., but <need>. Raise it to at least ... bytes<way_out>".
  void check_limit(std::int64_t bytes, const std::string& need,
                   const std::string& way_out = "") const;
  /// Throws HostMemoryError unless the model data that is to come fits on the device and the host
  /// together, with room to swap the largest tensor.
  void check_total(const Growth& growth) const;
  /// Whether `bytes` more would fit on the device beside what is pinned, and on the host too.
  [[nodiscard]] bool has_room(std::int64_t bytes) const;
  /// All that the host could hold, if the caller gave up `freed_bytes` of RAM.
  [[nodiscard]] std::int64_t host_capacity_bytes(std::int64_t freed_bytes = 0) const;
  /// The tensor of this kind whose use began last, or -1.
  [[nodiscard]] TensorId last_used(TensorKind kind) const;
  /// Whether the caller is in the middle of a change of the layout.
  [[nodiscard]] bool adjusting() const { return change_depth_ > 0; }
  [[nodiscard]] Usage usage() const;
  [[nodiscard]] PlacementLimits limits() const;
  [[nodiscard]] const Accounts& statistics() const { return accounts_; }
  [[nodiscard]] const MemoryStats& memory_stats() const { return collector_.stats(); }
  [[nodiscard]] bool warmup() const {
    return !residency_.list().trace() && residency_.foresight().guided_passes() == 0;
  }
  /// The trace, with its times if the device has got that far or if `wait`. In a loop that has
  /// ended no iteration, it is that of one pass.
  std::shared_ptr<const Trace> trace(bool wait);
  /// All that the limits leave for model data beside the memory that outlasts a pass.
  [[nodiscard]] std::int64_t room_between_passes() const {
    return limits().room_beside(lasting_bytes_);
  }
  [[nodiscard]] const PlacementPolicy& policy() const { return planner_.policy(); }
  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] Backend& backend() const { return state_.backend(); }

 private:
  /// Brackets a change of the model data on the device, so that the collector can tell the peaks of
  /// model and non-model memory apart. Changes nest.
  class Change {
   public:
    explicit Change(Engine& engine);
    ~Change();
    Change(const Change&) = delete;
    Change& operator=(const Change&) = delete;

   private:
    Engine& engine_;
  };

  Engine(const Device& device, std::shared_ptr<PlacementPolicy> policy, const Limits& limits,
         Payloads payloads);
  /// It tells lasting memory from activations in the message of an OutOfMemoryError.
  void begin_phase(bool stepping);
  void end_pass();
  void open_disk(const Limits& limits);
  /// `check_total`, where `away_bytes` are more than the host can hold.
  void check_disk_room(const Growth& growth, std::int64_t away_bytes) const;
  [[nodiscard]] Conditions conditions() const;
  /// What the limits leave now for one more tensor of model data, or for an activation.
  [[nodiscard]] std::int64_t free_bytes(bool for_activation = false) const;
  [[nodiscard]] double link_bytes_per_second() const;
  /// Drops kept results that are computed again faster than they are evicted. Returns their bytes.
  std::int64_t drop_cheap_results(std::int64_t bytes);
  /// Whether another thread waits in the middle of a change, which nothing else may disturb.
  [[nodiscard]] bool change_interrupted() const {
    return turn_.kept_by_other() && change_depth_ > 0;
  }

  TensorId vacant_id(const std::string& name, TensorKind kind);
  void make_room(std::int64_t bytes, bool allocated, const std::string& what);
  void admit(std::unique_ptr<Block> block, bool exposed = false);
  void admit_pinned(std::unique_ptr<Block> block);

  void carry_out(const Decision& decision);
  void swap_sparingly(const Decision& decision);
  void fetch_demanded(TensorId id);
  void prefetch(const std::vector<TensorId>& ids);
  void release_spare_pins();
  bool written_unannounced(TensorId id) const;

  void block_emptied(Block& block) override;
  void block_reloaded(Block& block) override;
  [[nodiscard]] std::int64_t reclaimable_bytes() const override { return residency_.held_bytes(); }
  std::int64_t reclaim(std::int64_t bytes) override;
  [[nodiscard]] std::string explain(std::int64_t asked_bytes) const override;
  [[nodiscard]] bool prefetching() const override { return prefetching_; }

  Device device_;
  DeviceState& state_;
  Payloads payloads_;
  std::int64_t model_data_limit_bytes_;
  Residency residency_;
  Planner planner_;
  Accounts accounts_;
  Transfers transfers_;
  Collector collector_;
  PeriodTimer timer_;
  PeriodTimer pass_timer_;
  std::optional<DeviceState::Cap> cap_;
  Clients<EngineClient> clients_;
  Turn turn_;
  absl::flat_hash_map<std::string, std::vector<TensorId>> ids_by_name_;
  /// The tensors that were pinned since the last adjustment.
  std::vector<TensorId> unprepared_;
  /// Prefetches that were postponed, or that found no memory. The next adjustment tries them again.
  std::vector<TensorId> late_prefetches_;
  /// The payloads whose last storage died while the turn was kept.
  std::vector<TensorId> emptied_;
  /// A new tensor that is allocated already, and waits for room in the books.
  std::int64_t arriving_bytes_ = 0;
  /// The non-model memory at the last `begin_phase`.
  std::int64_t lasting_bytes_ = 0;
  /// The activation that the running period has used. The trace counts it as pinned there, so it
  /// must not count as non-model memory too.
  std::int64_t given_back_bytes_ = 0;
  /// The most model data, and the most of all else but kept results, on the device or the host.
  std::int64_t most_model_bytes_ = 0;
  std::int64_t most_other_bytes_ = 0;
  int change_depth_ = 0;
  bool places_activations_ = false;
  bool stepping_ = false;
  bool prefetching_ = false;
  bool reclaiming_ = false;
  bool packed_ = false;
};

inline const Residency::Entry& Managed::entry() const {
  return engine->entry(id);
}

}  // namespace twinmem::detail
