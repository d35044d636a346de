#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include <twinmem/stateful_tensor/errors.h>

namespace twinmem {

namespace detail {
class DeferredUpdates;
}

namespace optim {

/// Parameters with their settings, which may be changed between steps.
struct ParamGroup {
  /// Dense fp32, bf16 or fp16 tensors.
  std::vector<at::Tensor> params;
  double lr = 1e-3;
  std::pair<double, double> betas{0.9, 0.999};
  double eps = 1e-8;
  /// By default 0.01 if it is decoupled, and none otherwise.
  std::optional<double> weight_decay;
  /// By default true for `AdamW` and false for `Adam`.
  std::optional<bool> decoupled_weight_decay;
  bool maximize = false;
};

struct AdamOptions {
  /// Scales the gradients of a step so that their joint norm is at most this.
  std::optional<double> max_grad_norm;
  /// The factor of `scale_loss` at the start.
  double loss_scale = 1;
  /// The factor doubles after this many finite steps in a row, and halves at a step that is not
  /// finite. With zero it stays.
  std::int64_t loss_scale_growth_interval = 0;
  /// fp32, or bf16 with stochastic rounding.
  c10::ScalarType moments_dtype = c10::kFloat;
  /// Makes the gradients of all parameters fp32, so that backward calls add up in fp32.
  bool accumulate_in_fp32 = false;
  /// The share of the managed elements that the CPU updates. By default it is tuned while training.
  std::optional<double> cpu_share;
  /// Of the stochastic rounding.
  std::uint32_t seed = 0;
  /// For sharded parameters: adds a small device tensor up over all ranks, in place.
  std::function<void(at::Tensor&)> sum_over_ranks;
};

/// One parameter's state. The tensors are live aliases, and undefined before its first step.
struct AdamState {
  std::int64_t step = 0;
  at::Tensor exp_avg;
  at::Tensor exp_avg_sq;
  /// For a bf16 weight the 16 low bits of its master, as int16. For an fp16 weight the fp32 master.
  at::Tensor extra;
};

/// What the steps so far have made of the loss scale.
struct AdamProgress {
  double loss_scale = 1;
  /// Since the loss scale last changed.
  std::int64_t finite_steps = 0;
  std::int64_t skipped_steps = 0;
};

/// Adam with fp32 precision for weights of any floating type. It finds the runtimes that manage its
/// parameters by itself. There, `step` only queues the updates, and each weight's next use waits
/// for its own. A step whose gradients are not finite changes nothing but the loss scale.
class TWINMEM_API Adam {
 public:
  explicit Adam(std::vector<ParamGroup> groups, AdamOptions options = {})
      : Adam(std::move(groups), std::move(options), false) {}
  /// Runs the updates that are still queued.
  virtual ~Adam();
  Adam(const Adam&) = delete;
  Adam& operator=(const Adam&) = delete;

  [[nodiscard]] std::vector<ParamGroup>& param_groups() { return groups_; }
  /// `gradient_scale`, an fp32 scalar on the device, is a further factor that the loss was scaled
  /// by.
  void step(const at::Tensor& gradient_scale = {});
  /// Drops the gradients.
  void zero_grad();
  /// Launches all queued updates. No result depends on calling it.
  void flush();

  /// `loss` times the loss scale, to call backward on.
  [[nodiscard]] at::Tensor scale_loss(const at::Tensor& loss) const;
  /// The unscaled norm of the last step before clipping, as a scalar on the device. Reading it
  /// waits for backward and for no update. Undefined before the first step.
  [[nodiscard]] at::Tensor last_grad_norm() const;
  /// The share of the elements that the CPU updates now.
  [[nodiscard]] double cpu_share() const;

  // These wait for the device.
  [[nodiscard]] AdamState state(const at::Tensor& weight);
  /// Copies the values in. With no moments, the parameter starts afresh.
  void load_state(const at::Tensor& weight, const AdamState& state);
  [[nodiscard]] AdamProgress progress() const;
  void load_progress(const AdamProgress& progress);

  [[nodiscard]] detail::DeferredUpdates& core() const { return *core_; }

 protected:
  Adam(std::vector<ParamGroup> groups, AdamOptions options, bool decoupled);

 private:
  std::vector<ParamGroup> groups_;
  bool decoupled_;
  std::shared_ptr<detail::DeferredUpdates> core_;
};

/// Adam with decoupled weight decay.
class TWINMEM_API AdamW final : public Adam {
 public:
  explicit AdamW(std::vector<ParamGroup> groups, AdamOptions options = {})
      : Adam(std::move(groups), std::move(options), true) {}
};

}  // namespace optim
}  // namespace twinmem
