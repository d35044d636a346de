#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <twinmem/placement/detail/planner.h>
#include <twinmem/runtime/detail/engine/transfers.h>
#include <twinmem/runtime/manager.h>
#include <twinmem/tracer/detail/collector.h>
#include <twinmem/tracer/detail/period_timer.h>

namespace at {
class Tensor;
}

namespace twinmem::detail {

class Engine;
class RuntimeCore;

struct Request {
  TensorId id = 0;
  Access access = Access::Read;
};

/// Pins that the engine's client can give up when nothing else makes room.
class PinHolder {
 public:
  virtual ~PinHolder() = default;
  /// Returns whether any pin was released.
  virtual bool release_spare_pins() = 0;
};

/// Updates that an optimizer has put off until their tensors are needed. Calls hold the Lock.
class DeferredWork {
 public:
  virtual ~DeferredWork() = default;
  /// Called before the tensors are pinned. It may use the engine.
  virtual void before_use(Engine& engine, std::span<const Request> requests) = 0;
  /// Backward has made or added to `weight.grad()`.
  virtual void gradient_arrived(const at::Tensor& weight) = 0;
  /// Runs all that is put off.
  virtual void settle() = 0;
  /// Lets go of all that refers to `engine`, which stops managing.
  virtual void forget(Engine& engine) = 0;
};

/// One manager's working parts: it takes uses, has the planner decide, and carries the decisions
/// out. Calls need the Lock.
class Engine final : public BlockOwner,
                     public Reclaimer,
                     public std::enable_shared_from_this<Engine> {
 public:
  /// The engine may be dropped from any thread.
  static std::shared_ptr<Engine> create(const Device& device,
                                        std::shared_ptr<PlacementPolicy> policy,
                                        const Limits& limits);
  ~Engine() override;

  /// Throws if the caller may not change anything: it is the policy, or a forked process.
  void check_callable(const char* operation) const;

  // Payloads.
  /// An id of this name and kind that has no payload, new if need be. A gradient is a new storage
  /// each iteration, but must keep its id for the trace to hold.
  TensorId vacant_id(const std::string& name, TensorKind kind);
  /// Makes `block` its tensor's payload without a use. Only the hard limits cause evictions.
  void admit(std::unique_ptr<Block> block);
  /// The same for a block that the iteration has just made on the device. It is a use.
  void admit_created(std::unique_ptr<Block> block);
  /// Makes room, then a new managed storage without values. It is a use, and stays pinned.
  c10::Storage make_pinned(const std::string& name, TensorKind kind, std::int64_t bytes);
  /// A new managed storage of zeros. It is no use.
  c10::Storage make_zeros(const std::string& name, TensorKind kind, std::int64_t bytes,
                          Place place);
  void remove(TensorId id);
  /// Counts device memory that the caller allocates and that never leaves.
  void add_fixed_bytes(std::int64_t bytes);
  /// Moves a tensor on the user's word.
  void move(TensorId id, Place place);

  // Uses.
  void pin(Request request);
  void unpin(TensorId id) { residency_.unpin(id); }
  /// Evicts and fetches, so that all pinned tensors are usable on the compute stream.
  void adjust();
  /// Pins and adjusts. If that fails, nothing stays pinned.
  void acquire(std::span<const Request> requests);
  /// Whether `requests` fit the hard limits beside what is pinned.
  [[nodiscard]] bool fits(std::span<const Request> requests) const;
  /// The most that one use can pin now, by the hard limits.
  [[nodiscard]] std::int64_t pinnable_bytes() const;

  // Deferred work.
  /// `work` is called for as long as it lives. Adding it again changes nothing.
  void defer(const std::shared_ptr<DeferredWork>& work);
  /// Runs what is put off for one tensor, as a read of it would, or for all.
  void settle(TensorId id);
  void settle();
  /// Settles, and has the work let go of the tensors.
  void end_deferring();
  void gradient_arrived(const at::Tensor& weight);
  /// Whether any engine has work put off. It needs no Lock.
  static bool any_deferred() { return deferred_count > 0; }
  static inline std::atomic<std::int64_t> deferred_count{0};

  /// `with_new_trace` runs once the trace is final. What it moves counts for the ending iteration.
  void end_iteration(const std::function<void()>& with_new_trace = nullptr);
  /// The trace, with its times if the device has got that far or if `wait`.
  std::shared_ptr<const Trace> trace(bool wait);
  [[nodiscard]] bool times_settled() const { return timer_.settled(); }
  /// Gives the allocator's cap back and stops evicting. Storages keep the memory they point at.
  void shut_down();
  void lift_cap() { cap_.reset(); }

  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] Backend& backend() const { return state_.backend(); }
  [[nodiscard]] PlacementLimits limits() const;
  [[nodiscard]] const PlacementPolicy& policy() const { return planner_.policy(); }
  [[nodiscard]] Residency& residency() { return residency_; }
  [[nodiscard]] Transfers& transfers() { return transfers_; }
  [[nodiscard]] Accounts& accounts() { return accounts_; }
  [[nodiscard]] const MemoryStats& memory_stats() const { return collector_.stats(); }

  PinHolder* pin_holder = nullptr;
  /// The open runtime that the engine works for, if any.
  RuntimeCore* runtime = nullptr;
  /// Whether a payload goes when its last storage dies.
  bool follows_storages = true;

 private:
  class Change;

  Engine(const Device& device, std::shared_ptr<PlacementPolicy> policy, const Limits& limits);
  [[nodiscard]] Conditions conditions() const;
  void carry_out(const Decision& decision);
  void prefetch(const std::vector<TensorId>& ids);
  void fetch_demanded(TensorId id);
  void make_room(std::int64_t bytes, bool allocated, const std::string& what);

  template <typename Call>
  void each_deferred(Call call);

  void block_emptied(Block& block) override;
  void block_reloaded(Block& block) override;
  [[nodiscard]] std::int64_t reclaimable_bytes() const override { return residency_.held_bytes(); }
  std::int64_t reclaim(std::int64_t bytes) override;
  [[nodiscard]] bool prefetching() const override { return prefetching_; }

  Device device_;
  DeviceState& state_;
  std::int64_t model_data_limit_bytes_;
  Residency residency_;
  Planner planner_;
  Accounts accounts_;
  Transfers transfers_;
  Collector collector_;
  PeriodTimer timer_;
  std::optional<DeviceState::Cap> cap_;
  absl::flat_hash_map<std::string, std::vector<TensorId>> ids_by_name_;
  std::vector<std::weak_ptr<DeferredWork>> deferred_;
  /// Pinned since the last adjustment.
  std::vector<TensorId> unprepared_;
  /// Prefetches that were put off, since their blocks awaited the CPU or memory was short.
  std::vector<TensorId> late_prefetches_;
  /// Allocated already, but waiting for room in the books.
  std::int64_t arriving_bytes_ = 0;
  int change_depth_ = 0;
  bool prefetching_ = false;
};

}  // namespace twinmem::detail
