#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/runtime/detail/optim/state_source.h>

namespace twinmem::detail {

/// An update that `step` has decided on, and that the compute stream does not wait for yet.
struct PendingUpdate {
  /// A raw alias, which keeps the values after `zero_grad`.
  at::Tensor gradient;
  /// Set once the update is queued on the CPU stream.
  std::optional<Fence> on_cpu;
  // An update in slices that failed half way goes on from here.
  c10::Storage staging;
  std::int64_t slice_elements = 0;
  std::int64_t computed_slices = 0;
  std::int64_t returned_slices = 0;
};

/// Says that a weight is one rank's part of a larger one that PyTorch has sharded. It takes no part
/// in autograd: its owner gives it a gradient for each step.
struct LocalShard {
  Share share;
  /// How many of the ranks that add their norms up hold these same elements.
  int replicas = 1;
  /// The tensors beside the weight that refer to its memory, and read it only by ops or under pins.
  int aliases = 0;
};

/// One parameter with its optimizer state. Calls need the Lock.
class Slot {
 public:
  Slot(at::Tensor weight, std::int64_t index, std::shared_ptr<const UpdateRule> rule)
      : weight_(std::move(weight)), index_(index) {
    set_rule(std::move(rule));
  }

  [[nodiscard]] const at::Tensor& weight() const { return weight_; }
  /// Its place among the optimizer's parameters.
  [[nodiscard]] std::int64_t index() const { return index_; }
  [[nodiscard]] std::string name() const;
  /// The open runtime that manages the weight, or that last did.
  [[nodiscard]] RuntimeCore* runtime() const;

  /// The rule of the pending update, or else of the latest.
  [[nodiscard]] const std::shared_ptr<const UpdateRule>& rule() const { return rule_; }
  /// Throws unless `rule` can update the weight with its gradient and its present state.
  void check(const UpdateRule& rule) const;
  /// Gives it the rule of its group. If there is state, that or its stand-in takes effect at the
  /// next `bind`, which converts the state if it must.
  void set_rule(std::shared_ptr<const UpdateRule> rule);
  [[nodiscard]] const std::optional<LocalShard>& local_shard() const { return local_shard_; }
  void set_local_shard(LocalShard shard);
  [[nodiscard]] bool trains() const { return weight_.requires_grad() || local_shard_; }
  /// Whether a stand-in is needed only because ranks share the weight inside its granules.
  [[nodiscard]] bool cut_inside_granules() const;
  /// The place of this rank's share in the whole weight, or zero.
  [[nodiscard]] std::int64_t share_begin() const;

  /// Follows the weight to the storage that it has now. If no runtime manages that, `fallback`
  /// does. Only a step has it take the gradient in too, since reading must work with memory full.
  void bind(RuntimeCore* fallback, bool stepping);
  void unbind();
  /// The storage that `bind` found. Updates go there, whatever is assigned to the weight later.
  [[nodiscard]] const at::Tensor& values() const { return values_.defined() ? values_ : weight_; }
  /// The gradient in the layout of the weight, as a raw alias.
  [[nodiscard]] at::Tensor gradient();
  /// Raises the weight's version for the optimizer's own write, as an in-place op would.
  void count_write();

  /// What the rule keeps for this weight.
  [[nodiscard]] StateParts parts() const { return rule_->parts(values().scalar_type()); }
  [[nodiscard]] std::int64_t state_bytes() const {
    return rule_->state_bytes(values().scalar_type(), values().numel());
  }
  /// The parts that exist. After `make_state`, they are all of `parts()` in that order.
  [[nodiscard]] const std::vector<StateTensor>& state() const { return state_; }
  /// Whether all moments exist.
  [[nodiscard]] bool has_state() const;
  /// Whether the state was made for the shape that the weight has now.
  [[nodiscard]] bool state_fits() const;
  /// Makes the parts that are missing. Without a runtime, `place` plays no part.
  void make_state(Place place);
  void drop_state();

  /// Someone else may be about to write the weight. This keeps a copy of it for `reconcile`.
  void before_outside_write();
  /// Clears the remainder of each element that differs from that copy.
  void reconcile();
  /// The remainder belongs to the values that the weight has now, whoever wrote them.
  void accept_weight();
  /// Undefined if there is none.
  [[nodiscard]] at::Tensor remainder() const;
  /// Whether the weight, its gradient or its state can be read or written without the engine
  /// hearing of it. The update cannot be put off then.
  [[nodiscard]] bool unguarded() const;

  std::optional<PendingUpdate> pending;

 private:
  at::Tensor make_part(const StatePart& part, Place place);
  [[nodiscard]] std::shared_ptr<const UpdateRule> chosen_rule() const;
  [[nodiscard]] std::optional<Share> share() const;
  void follow_rule();
  void conform_state();
  void follow_version();

  at::Tensor weight_;
  std::int64_t index_;
  std::shared_ptr<const UpdateRule> group_rule_;
  std::shared_ptr<const UpdateRule> rule_;
  std::weak_ptr<RuntimeCore> runtime_;
  at::Tensor values_;
  at::Tensor values_before_;
  std::vector<StateTensor> state_;
  std::optional<LocalShard> local_shard_;
  std::int64_t version_ = 0;
};

/// The shape of a part for a weight of the shape `sizes`.
TWINMEM_API std::vector<std::int64_t> shape_of(const StatePart& part, c10::IntArrayRef sizes);

}  // namespace twinmem::detail
