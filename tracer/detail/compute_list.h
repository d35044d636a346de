#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <twinmem/tracer/trace.h>

namespace twinmem::detail {

/// Records the running iteration and finds its place in the trace of an earlier one.
///
/// A use that the trace did not foresee leaves the index where it is. Two uses in a row that also
/// stand side by side elsewhere in the trace move the index there.
class ComputeList {
 public:
  /// Bounds the memory of a loop that never ends an iteration. A longer iteration is not traced.
  static constexpr std::int64_t kDefaultMostUses = std::int64_t{1} << 22;
  /// The handle of a use that was not recorded.
  static constexpr std::int64_t kUnrecorded = -1;

  explicit ComputeList(std::int64_t most_uses = kDefaultMostUses) : most_uses_(most_uses) {}

  /// Returns a handle for `mark_written` and `end_use`, good until the iteration ends.
  std::int64_t begin_use(TensorId id, Access access);
  void mark_written(std::int64_t handle);
  void end_use(std::int64_t handle);
  void record_free(TensorId id);
  /// Closes the open group. Returns false if no use has begun since the last call.
  bool record_adjustment();
  /// Raises the non-model peak of the running period.
  void record_non_model(std::int64_t bytes);
  /// Makes this iteration replace the trace even if its uses are the same.
  void invalidate() { departed_ = true; }

  /// Ends the iteration and returns whether it kept to the trace. If not, it becomes the trace, and
  /// `describe` fills in the tensors. An iteration with no use leaves the trace as it is.
  bool end_iteration(const std::function<void(Trace&)>& describe);
  /// Replaces the trace, between iterations. Null starts a new warm-up.
  void set_trace(std::shared_ptr<const Trace> trace);
  /// Follows a trace from an earlier run. It outlasts one departure, since a first iteration, which
  /// creates the optimizer's state, is unlike the others.
  void follow_saved_trace(std::shared_ptr<const Trace> trace);
  /// Replaces the trace by a copy with other measurements. `amend` must leave the uses alone.
  void amend_trace(const std::function<void(Trace&)>& amend);
  /// Counts the times that the trace's uses were replaced.
  [[nodiscard]] std::int64_t generation() const { return generation_; }

  [[nodiscard]] const std::shared_ptr<const Trace>& trace() const { return trace_; }
  /// The place of the latest use in the trace (in warm-up, in the recording); -1 before the first.
  [[nodiscard]] std::int64_t index() const { return index_; }
  /// Whether the trace foresaw the latest use.
  [[nodiscard]] bool on_trace() const { return trace_ && !lost_; }
  /// Counts the times that the index moved other than by one, which outdates every `next_use`.
  [[nodiscard]] std::int64_t jumps() const { return jumps_; }
  /// The first index after `index()` that uses `id`. It is past the end for the next iteration.
  [[nodiscard]] std::int64_t next_use(TensorId id) const;

 private:
  [[nodiscard]] std::span<const std::int64_t> indices_of(TensorId id) const;
  void follow(TensorId id);
  void finish_recording();
  void raise_curve();

  std::int64_t most_uses_;
  std::shared_ptr<const Trace> trace_;
  /// The indices of all uses, sorted by id, and where each id's share starts.
  std::vector<std::int64_t> indices_;
  std::vector<std::int64_t> first_of_id_;

  Trace recording_;
  std::int64_t group_start_ = 0;
  std::int64_t leading_non_model_bytes_ = 0;
  std::int64_t index_ = -1;
  std::int64_t jumps_ = 0;
  std::int64_t generation_ = 0;
  TensorId previous_id_ = -1;
  bool lost_ = false;
  bool departed_ = false;
  bool overflowed_ = false;
  bool saved_trace_ = false;
};

}  // namespace twinmem::detail
