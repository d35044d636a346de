#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <twinmem/runtime/adam.h>
#include <twinmem/runtime/detail/optim/cpu_share_tuner.h>
#include <twinmem/runtime/detail/optim/slot.h>
#include <twinmem/runtime/detail/optim/step_control.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {

struct UpdateGroup {
  std::span<const at::Tensor> weights;
  Hyperparameters settings;
};

/// Decides at each step on all updates, and runs each when its tensors are next needed. Exported
/// for the Python binding alone.
class TWINMEM_API DeferredUpdates final : public DeferredWork,
                                          public std::enable_shared_from_this<DeferredUpdates> {
 public:
  /// It may be dropped from any thread.
  static std::shared_ptr<DeferredUpdates> create(optim::AdamOptions options);
  ~DeferredUpdates() override;

  void add(std::span<const at::Tensor> weights);
  /// Has `runtime` manage the weights that no runtime does. Throws if training will not fit.
  void attach(RuntimeCore& runtime);
  void set_sum_over_ranks(std::function<void(at::Tensor&)> sum) {
    options_.sum_over_ranks = std::move(sum);
  }

  void step(const std::vector<UpdateGroup>& groups, const at::Tensor& outer_scale);
  void settle() override;

  [[nodiscard]] at::Tensor loss_scale();
  [[nodiscard]] at::Tensor last_norm() const;
  [[nodiscard]] double cpu_share() const;
  [[nodiscard]] bool tuning() const;
  [[nodiscard]] optim::AdamState state(const at::Tensor& weight);
  void make_state(const at::Tensor& weight);
  void load_state(const at::Tensor& weight, const optim::AdamState& state);
  [[nodiscard]] optim::AdamProgress progress() const;
  void load_progress(const optim::AdamProgress& progress);

 private:
  struct Member : Slot {
    using Slot::Slot;
    /// The gradient whose norm is in the control. With no storage, a norm is there but is stale.
    struct Measured {
      std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage;
      std::int64_t version = 0;
    };
    std::optional<Measured> measured;
    [[nodiscard]] bool has_measured(const c10::StorageImpl* gradient) const {
      return measured && measured->storage && measured->storage->_unsafe_get_target() == gradient;
    }
    /// Gradients that backward has delivered since the last step, and in the step before.
    std::int64_t arrivals = 0;
    std::int64_t usual_arrivals = 0;
    /// Rises in the order in which the last updates were needed.
    std::int64_t needed_at = 0;
    bool for_cpu = false;
  };
  enum class Role : std::uint8_t { Weight, State, Gradient };
  struct Watcher {
    Member* member;
    Role role;
  };
  class Busy;
  class CopyTrap;

  explicit DeferredUpdates(optim::AdamOptions options);
  Member& member_for(const at::Tensor& weight);
  void bind(Member& member);
  void watch(const at::Tensor& tensor, Member& member, Role role);
  void watch_state(Member& member);
  void measure(Member& member, const at::Tensor& gradient);
  std::vector<std::pair<Member*, PendingUpdate>> prepare_updates(
      const std::vector<UpdateGroup>& groups);
  void put_off(std::vector<std::pair<Member*, PendingUpdate>> updates);
  void start_cpu_share();
  void reload_up_to(const Member& member);
  void run(Member& member);

  void before_use(Engine& engine, std::span<const Request> requests) override;
  void gradient_arrived(const at::Tensor& weight) override;
  void forget(Engine& engine) override;

  optim::AdamOptions options_;
  StepControl control_;
  std::deque<Member> members_;
  absl::flat_hash_map<const c10::TensorImpl*, Member*> by_weight_;
  /// An entry that has outlived its storage can only cause work that was not needed yet.
  absl::flat_hash_map<const c10::StorageImpl*, absl::InlinedVector<Watcher, 1>> watchers_;
  std::weak_ptr<Engine> attached_;
  at::Tensor last_norm_;

  CpuShareTuner tuner_;
  /// The control's decisions for the CPU stream, and the updates there whose weights have not yet
  /// started back to the device.
  HostArena::Lease host_decided_;
  std::deque<Member*> to_reload_;
  /// Of the weights that have started back and have not been needed yet.
  std::int64_t reloading_bytes_ = 0;

  std::int64_t pending_count_ = 0;
  std::int64_t run_count_ = 0;
  bool busy_ = false;
};

/// Holds the Lock while the optimizer works. Its own uses are not reported back to it, and its ops
/// are hidden from whatever modes the caller is in, since an update can run inside any other op.
class DeferredUpdates::Busy {
 public:
  explicit Busy(DeferredUpdates& core) : core_(core), outer_(std::exchange(core.busy_, true)) {}
  ~Busy() { core_.busy_ = outer_; }
  Busy(const Busy&) = delete;
  Busy& operator=(const Busy&) = delete;

 private:
  Lock lock_;
  c10::InferenceMode ordinary_tensors_{false};
  c10::NoGradGuard no_grad_;
  c10::impl::ForceDispatchKeyGuard no_modes_{c10::default_included_set,
                                             c10::default_excluded_set | c10::python_ks};
  DeferredUpdates& core_;
  bool outer_;
};

}  // namespace twinmem::detail
