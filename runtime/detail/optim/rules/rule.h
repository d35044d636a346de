#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include <absl/container/inlined_vector.h>
#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <twinmem/runtime/detail/optim/kernels/jobs.h>
#include <twinmem/stateful_tensor/detail/base/rounding.h>
#include <twinmem/stateful_tensor/export.h>

namespace twinmem::detail {

/// One tensor of the state that a rule keeps for a weight. It starts as zeros.
struct StatePart {
  enum class Role : std::uint8_t {
    /// A statistic of past gradients. Saved state is incomplete without it.
    Moment,
    /// Integers that extend the weight's precision. They are cleared for each element that someone
    /// else changes.
    Remainder,
    /// A more precise copy of the weight. The kernel must notice an element that someone else has
    /// changed, and a copy that is all zeros.
    Master
  };

  /// Its name in state dicts and checkpoints. It must be a literal.
  std::string_view key;
  c10::ScalarType dtype = c10::kFloat;
  Role role = Role::Moment;
  /// With 1, the part has the shape and the strides of the weight. Otherwise it is flat, with one
  /// item for each so many elements, in the order of memory. A block's scale is such a part.
  std::int64_t elements_per_item = 1;

  [[nodiscard]] std::int64_t items(std::int64_t elements) const {
    return divide_up(elements, elements_per_item);
  }
  [[nodiscard]] std::int64_t bytes(std::int64_t elements) const {
    return items(elements) * static_cast<std::int64_t>(c10::elementSize(dtype));
  }
  [[nodiscard]] bool is_moment() const { return role == Role::Moment; }
  bool operator==(const StatePart&) const = default;
};

using StateParts = absl::InlinedVector<StatePart, kMostStateParts>;

/// The mathematics of an optimizer, with the settings of one parameter group at one step. A rule
/// never changes, so an update that is put off keeps the settings that it was decided with.
///
/// All else is done for a rule by `DeferredUpdates`: clipping, loss scaling, when and where an
/// update runs, and the state's memory, state dicts and checkpoints.
class TWINMEM_API UpdateRule {
 public:
  virtual ~UpdateRule() = default;

  /// The state of a weight of this type, which is fp32, bf16 or fp16.
  [[nodiscard]] virtual StateParts parts(c10::ScalarType weight_type) const = 0;
  /// The sets of parts that it can take state over from, its own included. `fill_state` converts.
  [[nodiscard]] virtual std::vector<StateParts> forms(c10::ScalarType weight_type) const {
    return {parts(weight_type)};
  }
  /// The rule that updates a weight of so many `elements` in this one's place, or null. With
  /// `whole_granules`, the weight is row-major, and ranks share it only at multiples of `granule`.
  [[nodiscard]] virtual std::shared_ptr<const UpdateRule> stand_in(std::int64_t /*elements*/,
                                                                   bool /*whole_granules*/) const {
    return nullptr;
  }
  /// A tensor is cut into jobs only at multiples of this many elements. It must be a multiple of
  /// each part's `elements_per_item`.
  [[nodiscard]] virtual std::int64_t granule() const { return 1; }
  /// Whether the CPU may take updates over from a GPU. That needs kernels with the same bits.
  [[nodiscard]] virtual bool runs_on_cpu() const { return true; }
  /// Runs a job: on the CPU at once and without throwing, or on the current CUDA stream.
  virtual void update(const UpdateJob& job, c10::DeviceType device) const = 0;

  [[nodiscard]] std::int64_t state_bytes(c10::ScalarType weight_type, std::int64_t elements) const {
    std::int64_t bytes = 0;
    for (const StatePart& part : parts(weight_type)) bytes += part.bytes(elements);
    return bytes;
  }
};

/// The rule that updates such a weight: `rule`, or its stand-in.
inline std::shared_ptr<const UpdateRule> rule_for(const std::shared_ptr<const UpdateRule>& rule,
                                                  std::int64_t elements, bool whole_granules) {
  const std::shared_ptr<const UpdateRule> other = rule->stand_in(elements, whole_granules);
  return other ? other : rule;
}

}  // namespace twinmem::detail
