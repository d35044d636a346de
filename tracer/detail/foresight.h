#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include <absl/container/flat_hash_set.h>

#include <twinmem/tracer/detail/compute_list.h>

// Note [Passes]
// ~~~~~~~~~~~~~
// Many loops do not repeat their iterations: the number of micro-batches varies, an evaluation
// comes between two steps, a generation has any length, a server has no iterations at all. What
// they repeat is *passes*. A pass is a forward with all that follows it until the next one, or an
// optimizer's step. Its *key* is the module that opened it, and whether gradients were on. Uses
// that follow a backward, as those of clipping do, are a pass of their own.
//
// Two lists record the uses, and the planner follows one of them, the *guide*:
//
// - The iteration's list guides each pass that its trace foresees. An iteration with fewer passes
//   skips the others, and leaves the trace as it is, so a loop settles on its longest iteration.
//   One with other passes is remembered beside a trace that has proved itself, and is taken up when
//   its passes come again. So an evaluation or a save does not cost the next step its plan.
//   A model that keeps choosing new paths, through experts or past layers, keeps the trace that it
//   has: the list finds its place again after each choice.
// - The pass's list takes each unforeseen pass whose key has come before in this iteration for an
//   iteration of its own. It guides once it has a trace for that key. That plan repeats for ever,
//   which is right for a run of passes whose end nobody knows.
//
// A loop that repeats exactly has no unforeseen pass, and pays for only the first list.
namespace twinmem::detail {

/// Records uses, and knows which trace foresees the next ones. See Note [Passes].
class Foresight {
 public:
  /// A use's handles in both lists.
  struct Handle {
    std::int64_t iteration = ComputeList::kUnrecorded;
    std::int64_t pass = ComputeList::kUnrecorded;
  };
  /// Which of the lists have started a period.
  struct NewPeriod {
    bool iteration = false;
    bool pass = false;
  };

  explicit Foresight(std::int64_t most_uses) : iteration_(most_uses), pass_(most_uses) {}

  /// Without it, only the iteration's list is used, and any other iteration replaces its trace.
  void plan_by_passes() { by_passes_ = true; }
  /// They tell whether the size of a batch matters. See Note [Size classes].
  void set_limits(const RoomLimits& limits) { limits_ = limits; }
  /// Notes the call of an outermost module, or a step, and returns whether it opens a pass.
  /// Modules that are called in turn belong to one pass, until one of them comes again.
  bool note_call(PassKind kind, std::string_view module);
  /// Call `end_pass` first.
  void begin_pass(PassKind kind, std::string_view module);
  Outcome end_pass(const ComputeList::Describe& describe);
  /// Call `end_pass` first.
  Outcome end_iteration(const ComputeList::Describe& describe);

  // See `ComputeList`.
  Handle begin_use(TensorId id, Access access);
  void mark_written(Handle handle);
  void end_use(Handle handle);
  void record_free(TensorId id);
  NewPeriod record_adjustment();
  void record_non_model(std::int64_t bytes);
  void invalidate();

  [[nodiscard]] ComputeList& iteration() { return iteration_; }
  [[nodiscard]] const ComputeList& iteration() const { return iteration_; }
  [[nodiscard]] ComputeList& pass() { return pass_; }
  [[nodiscard]] const ComputeList& guide() const { return pass_guides_ ? pass_ : iteration_; }
  /// Of the running pass.
  [[nodiscard]] std::optional<PassKind> kind() const { return kind_; }
  [[nodiscard]] bool records_pass() const { return records_pass_; }
  /// How many passes of this iteration the pass's list has guided.
  [[nodiscard]] std::int64_t guided_passes() const { return guided_passes_; }

 private:
  ComputeList iteration_;
  ComputeList pass_;
  /// The keys of the calls in this pass, and of the passes in this iteration.
  absl::flat_hash_set<std::size_t> called_;
  absl::flat_hash_set<std::size_t> begun_;
  RoomLimits limits_;
  std::optional<PassKind> kind_;
  std::int64_t guided_passes_ = 0;
  bool by_passes_ = false;
  bool records_pass_ = false;
  bool pass_guides_ = false;
};

}  // namespace twinmem::detail
