#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include <absl/functional/function_ref.h>

#include <twinmem/tracer/detail/known_trace.h>

namespace twinmem::detail {

/// How an iteration compared with the trace, and what became of it.
enum class Outcome : std::uint8_t {
  /// It had the trace's uses.
  Kept,
  /// It left some of the trace's passes out, and kept to the others.
  Covered,
  /// It had the trace's passes and most of its uses, and the model seems to choose the others anew
  /// each time. The trace stays.
  Strayed,
  /// It is the trace now.
  Replaced,
  /// It says nothing about the trace, which stays.
  PassedOver,
};

[[nodiscard]] inline bool is_steady(Outcome outcome) {
  return outcome == Outcome::Kept || outcome == Outcome::Covered;
}

/// Whether the trace stays, and learns from the iteration's measurements.
[[nodiscard]] inline bool confirms_trace(Outcome outcome) {
  return is_steady(outcome) || outcome == Outcome::Strayed;
}

/// Records the running iteration and finds its place in the trace of an earlier one.
///
/// A use that the trace did not foresee leaves the index where it is. Two uses in a row that also
/// stand side by side elsewhere in the trace move the index there. If the list is told where passes
/// begin, it also moves by those, and remembers a few other traces. See Note [Passes].
class ComputeList {
 public:
  /// Bounds the memory of a loop that never ends an iteration. A longer iteration is not traced.
  static constexpr std::int64_t kDefaultMostUses = std::int64_t{1} << 22;
  /// The handle of a use that was not recorded.
  static constexpr std::int64_t kUnrecorded = -1;
  /// Fills in the tensors of a new trace.
  using Describe = std::function<void(Trace&)>;

  explicit ComputeList(std::int64_t most_uses = kDefaultMostUses) : most_uses_(most_uses) {}

  /// Moves to the trace's next pass of this kind and module. Returns false if no trace foresees
  /// one. The limits tell whether the size of the batch matters.
  bool begin_pass(PassKind kind, std::string_view module, const RoomLimits& limits);
  /// Returns a handle for `mark_written` and `end_use`. They ignore it once the iteration has
  /// ended.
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

  /// An iteration with no use leaves the trace as it is.
  Outcome end_iteration(const Describe& describe);
  /// For each period of the iteration that has just ended, its number in the trace, or -1. It is
  /// empty if the trace needs no more times.
  [[nodiscard]] const std::vector<std::int32_t>& traced_periods() const { return traced_periods_; }
  /// Raises the traced activations to the sizes that they had in that iteration, which are zero for
  /// those that it did not make.
  void raise_activations(absl::FunctionRef<std::int64_t(TensorId)> bytes_of);
  /// Replaces the trace, between iterations. Null starts a new warm-up.
  void set_trace(std::shared_ptr<const Trace> trace);
  /// Follows a trace from an earlier run. It outlasts one departure, since a first iteration, which
  /// creates the optimizer's state, is unlike the others.
  void follow_saved_trace(std::shared_ptr<const Trace> trace);
  /// The trace of this generation, which may be a former one by now. Null if it is forgotten.
  [[nodiscard]] KnownTrace* find(std::int64_t generation);
  [[nodiscard]] bool timed() const { return known_.timed; }
  /// The periods that this iteration has begun.
  [[nodiscard]] std::int64_t period_count() const { return now_.period_count; }
  /// Changes when the trace's uses do.
  [[nodiscard]] std::int64_t generation() const { return known_.generation; }

  [[nodiscard]] const std::shared_ptr<const Trace>& trace() const { return known_.trace; }
  /// The trace for the batch at hand. See Note [Size classes].
  [[nodiscard]] const std::shared_ptr<const Trace>& sized_trace() const {
    return known_.sized(size_class_);
  }
  [[nodiscard]] std::int32_t size_class() const {
    return known_.sizes.copy(size_class_) ? size_class_ : 0;
  }
  /// See `KnownTrace::as_taken`.
  [[nodiscard]] std::shared_ptr<const Trace> trace_as_taken() const { return known_.as_taken(); }
  /// The place of the latest use in the trace (in warm-up, in the recording); -1 before the first.
  [[nodiscard]] std::int64_t index() const { return index_; }
  /// Whether the trace foresaw the latest use.
  [[nodiscard]] bool on_trace() const { return trace() && !lost_; }
  /// The first index after `index()` that uses `id`. It is past the end for the next iteration.
  [[nodiscard]] std::int64_t next_use(TensorId id) const;

 private:
  /// All that starts afresh with each iteration.
  struct Recording {
    Trace trace;
    /// The trace's passes that it has taken.
    std::vector<TakenPass> taken;
    /// For each use, the index at which the trace foresaw it, or -1.
    std::vector<std::int32_t> places;
    std::int64_t group_start = 0;
    std::int64_t period_count = 0;
    std::int64_t leading_non_model_bytes = 0;
    /// The uses that were not the next one of the trace.
    std::int64_t surprises = 0;
    /// The uses that the trace did not foresee at all.
    std::int64_t lost_uses = 0;
    /// How far the index has jumped, less what the uses have earned.
    std::int64_t jump_debt = 0;
    /// The ordinal of the trace's pass that should come next.
    std::size_t next_pass = 0;
    bool unforeseen_pass = false;
    bool overflowed = false;
  };

  /// The latest iterations, if all of them left passes out.
  struct ShortRun {
    std::int64_t iterations = 0;
    std::size_t most_passes = 0;
    /// The passes of the last, and how many in a row have had them.
    std::vector<TracedPass> passes;
    std::int64_t streak = 0;
  };

  // Recording and following (compute_list.cpp).
  void follow(TensorId id, Access access);
  [[nodiscard]] std::optional<std::int64_t> find_place(TensorId id, Access access) const;
  void end_period();
  bool take_up_former_trace();
  /// Returns false, and gives the recording up, if it has no room for one more of something.
  bool has_room(std::size_t count);
  void finish_recording();
  void start_recording();

  // Ending an iteration (judging.cpp).
  Outcome judge(const Describe& describe);
  [[nodiscard]] bool covered() const;
  /// Whether the model seems to choose a part of its path anew in each iteration.
  bool strays();
  /// Whether the loop seems to have dropped the passes that this iteration left out for good.
  bool stays_short();
  KnownTrace learn(const Describe& describe);
  void remember(KnownTrace other);
  void raise_curve();
  void match_periods(Outcome outcome);

  std::int64_t most_uses_;
  KnownTrace known_;
  /// Traces with other passes, the most recently followed first.
  std::deque<KnownTrace> former_;
  Recording now_;
  std::vector<std::int32_t> traced_periods_;
  /// The handle of the recording's first use.
  std::int64_t first_handle_ = 0;
  std::int64_t index_ = -1;
  /// The use that opened the running period or -1, and the period's non-model peak so far.
  std::int64_t period_place_ = -1;
  std::int64_t period_peak_bytes_ = 0;
  /// See Note [Size classes]. A pass has the class of the one before it until its probe has ended.
  std::int64_t probe_ = kNever;
  std::int32_t size_class_ = 0;
  /// The class of the largest batch in the iteration that has just ended.
  std::int32_t largest_class_ = 0;
  std::int64_t generations_ = 0;
  ShortRun short_run_;
  std::int64_t shortenings_ = 0;
  /// How many iterations in a row have had the passes of the one before but other uses, and a hash
  /// of the last one's uses.
  std::int64_t new_paths_ = 0;
  std::size_t last_path_ = 0;
  TensorId previous_id_ = -1;
  bool lost_ = false;
  bool departed_ = false;
  bool saved_trace_ = false;
  /// The trace is that of a warm-up, whose extra passes are not the loop's.
  bool warmup_trace_ = false;
};

}  // namespace twinmem::detail
