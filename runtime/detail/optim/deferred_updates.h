#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>

#include <twinmem/runtime/detail/optim/arrivals.h>
#include <twinmem/runtime/detail/optim/cpu_share.h>
#include <twinmem/runtime/detail/optim/settings.h>
#include <twinmem/runtime/detail/optim/slot.h>
#include <twinmem/runtime/detail/optim/step_control.h>
#include <twinmem/runtime/detail/torch/key.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

// Note [The deferred update]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~
// Exact clipping needs the norm of all gradients, so no weight can be updated before backward ends.
// A stock optimizer then streams all its state through the device while nothing else computes.
// twinmem splits the step in two, and hides the second half behind the next forward.
//
// 1. `step` *decides*. A kernel turns the gradients' norms into a `Verdict`: whether to skip, and
//    by how much to scale. It stays on the device, so `step` does not wait. Each weight with a
//    gradient now has a `PendingUpdate`, which keeps that gradient alive after `zero_grad`.
// 2. Each update *runs* when its result is first needed. The engine tells of every use of a weight,
//    a gradient or a part of the state (`before_use`), and the update is launched just before that
//    use. It is an ordinary use itself, so the trace records it and the plan prefetches for it.
//
//        backward | step | update 0, forward 0 | update 1, forward 1 | ...     compute stream
//                        | state 1 comes in    | state 2 in, state 0 out       the link
//
// The updates of the weights that are needed last can go to the CPU instead (`CpuShare`). They
// start inside `step`, and have the whole forward to finish in.
//
// An update is put off only if nothing can reach its tensors unseen (`Slot::unguarded`). Otherwise
// it runs inside `step`. The next `step`, a save and `close` run all that is still pending.
namespace twinmem::detail {

/// Weights, and the rule that updates them in one step.
struct UpdateGroup {
  std::vector<at::Tensor> weights;
  std::shared_ptr<const UpdateRule> rule;
};

/// One weight's state, with its parts under their keys. It has none before the weight's first step.
struct WeightState {
  std::int64_t step = 0;
  std::vector<NamedTensor> parts;

  /// Undefined if there is no such part.
  [[nodiscard]] at::Tensor find(std::string_view key) const;
};

/// What the steps so far have made of the loss scale.
struct Progress {
  double loss_scale = 1;
  std::int64_t finite_steps = 0;
  std::int64_t skipped_steps = 0;
};

/// All of an optimizer but its mathematics, which is an `UpdateRule`. See Note [The deferred
/// update]. Any thread may call it. It is exported for the Python binding alone.
class TWINMEM_API DeferredUpdates final : public EngineClient,
                                          public RuntimeClient,
                                          public std::enable_shared_from_this<DeferredUpdates> {
 public:
  /// Throws InvalidArgumentError for an option that is out of range. Any thread may drop the
  /// result.
  static std::shared_ptr<DeferredUpdates> create(StepOptions options);
  ~DeferredUpdates() override;

  /// Takes in the weights that are new, and notes the rules of all. `step` does so too.
  void add(const std::vector<UpdateGroup>& groups);
  /// For a weight that was added. See `LocalShard`.
  void set_local_shard(const at::Tensor& weight, LocalShard shard);
  /// See `StepOptions`.
  void set_sum_over_ranks(std::function<void(at::Tensor&)> sum);
  /// Has `runtime` manage the weights that no runtime does. Throws if training will not fit.
  void attach(RuntimeCore& runtime);

  /// `outer_scale` is undefined, or a further factor that the loss was scaled by.
  void step(const std::vector<UpdateGroup>& groups, const at::Tensor& outer_scale);
  /// Launches all pending updates.
  void settle() override;
  /// The same for an owner that is being destroyed, which can happen inside any other operation.
  void settle_when_idle() noexcept;

  // Showing and taking in state (deferred_state.cpp). What reads a count waits for the device.

  [[nodiscard]] at::Tensor scale_loss(const at::Tensor& loss);
  [[nodiscard]] at::Tensor last_norm() const;
  [[nodiscard]] double cpu_share() const;
  [[nodiscard]] bool tuning() const;
  [[nodiscard]] bool has(const at::Tensor& weight) const;
  /// What the rule keeps for a weight that was added, and the forms that it can convert.
  [[nodiscard]] StateParts parts(const at::Tensor& weight);
  [[nodiscard]] std::vector<StateParts> forms(const at::Tensor& weight);
  /// The tensors are live aliases. The moments come first.
  [[nodiscard]] WeightState state(const at::Tensor& weight);
  /// Brings the remainders that `state` has shown up to date with writes to their weights.
  void reconcile();
  /// Says that the remainder belongs to the weight as that is now, whatever was written to it.
  void accept_weight(const at::Tensor& weight);
  /// Makes the parts that are missing, as zeros.
  void make_state(const at::Tensor& weight);
  enum class Source : std::uint8_t {
    /// From a file or a state dict. Its remainder holds, whatever was written to the weight before.
    Saved,
    /// What `state` showed, which the user may have changed.
    Shown
  };
  /// Throws InvalidArgumentError if `load_state` would refuse the state.
  void check_state(const at::Tensor& weight, const WeightState& state);
  /// Copies the values in, from any of the rule's forms. With no moments, the weight starts afresh.
  void load_state(const at::Tensor& weight, const WeightState& state, Source source);
  /// While the token lives, what is written to the weights belongs to the state that was loaded, so
  /// it clears no remainder. It lets the weights be loaded after the state.
  [[nodiscard]] std::shared_ptr<void> keep_masters();
  [[nodiscard]] Progress progress() const;
  void load_progress(const Progress& progress);
  [[nodiscard]] const StepOptions& options() const { return options_; }

 private:
  struct Member : Slot {
    using Slot::Slot;

    /// Which gradient the squared norm in the `StepControl` belongs to.
    struct Measured {
      /// No value if that gradient has been written since.
      std::optional<WeakStorage> storage;
      std::int64_t version = 0;
    };
    /// No value if the control has no norm for this weight.
    std::optional<Measured> measured;
    [[nodiscard]] bool has_measured(StorageKey gradient) const {
      return measured && measured->storage && storage_key(*measured->storage) == gradient;
    }
    Arrivals arrivals;
    /// It rises in the order in which the last updates were needed.
    std::int64_t needed_at = 0;
    /// The CPU did its last update, and so will probably do the next.
    bool for_cpu = false;
  };

  /// What a storage is to a member.
  enum class Role : std::uint8_t { Weight, State, Gradient };
  struct Watcher {
    Member* member;
    Role role;
  };
  using Updates = std::vector<std::pair<Member*, PendingUpdate>>;

  /// Holds the Lock while the optimizer works. Its own uses are not reported back to it, and its
  /// ops are hidden from the caller's modes, since an update can run inside any other op.
  class Busy {
   public:
    explicit Busy(DeferredUpdates& owner);
    ~Busy() { owner_.busy_ = outer_; }
    Busy(const Busy&) = delete;
    Busy& operator=(const Busy&) = delete;

   private:
    Lock lock_;
    WithoutModes unseen_;
    DeferredUpdates& owner_;
    bool outer_ = false;
  };

  explicit DeferredUpdates(StepOptions options);
  [[nodiscard]] Member* find(const at::Tensor& weight) const;
  Member& member_of(const at::Tensor& weight);
  Member& take_in(const at::Tensor& weight, const std::shared_ptr<const UpdateRule>& rule);
  void join(RuntimeCore& runtime);
  void advise_on_host_memory(RuntimeCore& runtime) const;
  void bind(Member& member, bool stepping = false);
  void watch(const at::Tensor& tensor, Member& member, Role role);
  void watch_state(Member& member);
  void measure(Member& member, const at::Tensor& gradient);
  Updates prepare_updates(const std::vector<UpdateGroup>& groups);
  [[nodiscard]] at::Tensor own_squared_norm();
  void put_off(Updates updates);
  void start_cpu_share();
  [[nodiscard]] std::vector<std::shared_ptr<void>> guard_step(
      const std::vector<UpdateGroup>& groups);
  void run(Member& member);
  void launch(Member& member);
  void run_before_alias(Member& member);

  void before_use(Engine& engine, std::span<const Request> requests) override;
  void gradient_arrived(const at::Tensor& weight) override;
  void leave(RuntimeCore& runtime) override;

  StepOptions options_;
  StepControl control_;
  CpuShare cpu_share_;
  std::deque<Member> members_;
  absl::flat_hash_map<TensorKey, Member*> by_weight_;
  /// An entry may outlive its storage. Its key can then only start an update earlier than need be.
  absl::flat_hash_map<StorageKey, absl::InlinedVector<Watcher, 1>> watchers_;
  std::weak_ptr<RuntimeCore> attached_;
  /// The runtimes that it is a client of.
  std::vector<std::weak_ptr<RuntimeCore>> joined_;
  at::Tensor last_norm_;
  /// For each member, one over its replicas. It is made when it is first needed.
  at::Tensor norm_factors_;
  std::atomic<std::int64_t> pending_count_{0};
  std::int64_t run_count_ = 0;
  int masters_kept_ = 0;
  bool busy_ = false;
  bool warned_of_cuts_ = false;
};

}  // namespace twinmem::detail
