#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include <ATen/core/Tensor.h>

#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/runtime/detail/optim/kernels/kernels.h>

namespace twinmem::detail {

Format format_of(c10::ScalarType type);
/// A tensor on the same bytes that has no dispatch key of ours, so ops on it are not uses.
at::Tensor raw_alias(const at::Tensor& tensor);

/// An update that `step` has decided on and that has not yet been ordered before the compute
/// stream.
struct PendingUpdate {
  Hyperparameters group;
  /// A raw alias, which keeps the values after `zero_grad`.
  at::Tensor gradient;
  /// Set once the update is queued on the CPU stream.
  std::optional<Fence> on_cpu;
  /// An update in slices that failed half way goes on from here.
  c10::Storage staging;
  std::int64_t computed_slices = 0;
  std::int64_t returned_slices = 0;
};

/// One parameter and its state, which has the same layout in memory. Calls need the Lock.
class Slot {
 public:
  /// The places in `state()`.
  enum Part : std::uint8_t { Extra, ExpAvg, ExpAvgSq };

  Slot(at::Tensor weight, std::int64_t index, c10::ScalarType moments_dtype)
      : weight_(std::move(weight)), index_(index), moments_dtype_(moments_dtype) {}

  [[nodiscard]] const at::Tensor& weight() const { return weight_; }
  [[nodiscard]] std::int64_t index() const { return index_; }
  [[nodiscard]] std::string name() const;
  /// The engine that manages the weight, or last did and is still open.
  [[nodiscard]] Engine* engine() const;
  /// Throws unless the weight and its gradient can be updated.
  void check() const;

  /// Follows the weight to the storage that it has now, which `fallback` manages if no engine does.
  void bind(Engine* fallback);
  void unbind();
  /// The storage that `bind` found. Updates go there, whatever is assigned to the weight later.
  [[nodiscard]] const at::Tensor& values() const { return values_.defined() ? values_ : weight_; }
  /// The gradient in the layout of the weight, as a raw alias.
  [[nodiscard]] at::Tensor gradient();
  /// Notes a write by the optimizer, as an in-place op would.
  void count_write();

  /// Some are undefined: all before `make_state`, and `Extra` for an fp32 weight.
  [[nodiscard]] const std::array<at::Tensor, 3>& state() const { return state_; }
  [[nodiscard]] std::optional<c10::ScalarType> dtype_of(Part part) const;
  [[nodiscard]] std::int64_t state_bytes_per_element() const;
  /// Makes what is missing of the state. Without an engine `place` plays no part.
  void make_state(Place place);
  void drop_state();

  /// Remembers the weight's values before someone else may write them.
  void before_outside_write();
  /// Clears the remainder of each element that has changed since then.
  void reconcile();

  /// Whether a write or a raw read can reach these tensors without the engine hearing of it.
  [[nodiscard]] bool unguarded() const;

  std::optional<PendingUpdate> pending;

 private:
  at::Tensor make_part(Part part, Place place);
  void conform_state();
  /// For a weight that is not managed, all that is known of a write is that there was one.
  void follow_version();

  at::Tensor weight_;
  std::int64_t index_;
  c10::ScalarType moments_dtype_;
  std::weak_ptr<Engine> engine_;
  at::Tensor values_;
  at::Tensor values_before_;
  std::array<at::Tensor, 3> state_;
  std::int64_t version_ = 0;
  bool left_alone_ = false;
};

}  // namespace twinmem::detail
