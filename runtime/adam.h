#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include <twinmem/runtime/optimizer.h>

namespace twinmem::optim {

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
  /// For `AdamW8bit`: the group keeps the state that `AdamW` would.
  bool fp32_state = false;
};

struct AdamOptions {
  /// Scales the gradients of a step so that their joint norm is at most this.
  std::optional<double> max_grad_norm;
  /// The factor of `scale_loss` at the start.
  double loss_scale = 1;
  /// The factor doubles after this many finite steps in a row, and halves at a step that is not
  /// finite. With zero it stays.
  std::int64_t loss_scale_growth_interval = 0;
  /// fp32, or bf16 with stochastic rounding. `AdamW8bit` takes only the default.
  c10::ScalarType moments_dtype = c10::kFloat;
  /// Makes the gradients of all parameters fp32, so that backward calls add up in fp32.
  bool accumulate_in_fp32 = false;
  /// The fraction of the managed elements that the CPU updates. By default it is tuned while
  /// training.
  std::optional<double> cpu_share;
  /// The seed of the stochastic rounding.
  std::uint32_t seed = 0;
  /// For a loop that owns its shards: adds a small device tensor up over all ranks, in place. The
  /// weights of a `ShardedRuntime` do not need it.
  std::function<void(at::Tensor&)> sum_over_ranks;
};

/// One parameter's state. The tensors are live aliases, and undefined before its first step.
struct AdamState {
  std::int64_t step = 0;
  at::Tensor exp_avg;
  at::Tensor exp_avg_sq;
  /// For a bf16 weight the 16 low bits of its master, as int16. For an fp16 weight the fp32 master.
  at::Tensor extra;
  /// Defined only for 8-bit state. The moments are then codes, and `extra` is an int8 remainder.
  at::Tensor moment_scales;
};

/// What the steps so far have made of the loss scale.
struct AdamProgress {
  double loss_scale = 1;
  /// Since the loss scale last changed.
  std::int64_t finite_steps = 0;
  std::int64_t skipped_steps = 0;
};

/// Adam with fp32 precision for weights of any floating type.
class TWINMEM_API Adam : public Optimizer {
 public:
  explicit Adam(std::vector<ParamGroup> groups, AdamOptions options = {})
      : Adam(std::move(groups), std::move(options), false) {}

  [[nodiscard]] std::vector<ParamGroup>& param_groups() { return groups_; }
  /// Drops the gradients.
  void zero_grad();

  // These wait for the device.
  [[nodiscard]] AdamState state(const at::Tensor& weight);
  /// Copies the values in, and converts them to or from 8-bit state. With no moments, the parameter
  /// starts afresh.
  void load_state(const at::Tensor& weight, const AdamState& state);
  [[nodiscard]] AdamProgress progress() const;
  void load_progress(const AdamProgress& progress);

 protected:
  Adam(std::vector<ParamGroup> groups, AdamOptions options, bool decoupled, bool eight_bit = false);

 private:
  [[nodiscard]] std::vector<detail::UpdateGroup> update_groups() const override;
  [[nodiscard]] std::string class_name() const override;
  [[nodiscard]] std::string group_settings(std::size_t group) const override;
  [[nodiscard]] std::function<void()> read_group_settings(std::size_t group,
                                                          const std::string& json) override;

  std::vector<ParamGroup> groups_;
  c10::ScalarType moments_dtype_;
  bool decoupled_;
  bool eight_bit_;
};

/// Adam with decoupled weight decay.
class TWINMEM_API AdamW final : public Adam {
 public:
  explicit AdamW(std::vector<ParamGroup> groups, AdamOptions options = {})
      : Adam(std::move(groups), std::move(options), true) {}
};

/// AdamW with a byte for each moment, and a master that is one byte longer than a 16-bit weight.
/// Weights of under 4,096 elements, and those that are not row-major, keep the state of `AdamW`.
class TWINMEM_API AdamW8bit final : public Adam {
 public:
  explicit AdamW8bit(std::vector<ParamGroup> groups, AdamOptions options = {})
      : Adam(std::move(groups), std::move(options), true, true) {}
};

}  // namespace twinmem::optim
