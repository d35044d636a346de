#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include <twinmem/tracer/detail/known_trace.h>

namespace twinmem::detail {

/// How an iteration compared with the trace, and what became of it.
enum class Outcome : std::uint8_t {
  /// It had the trace's uses.
  Kept,
  /// It left some of the trace's passes out, and kept to the others.
  Covered,
  /// It is the trace now.
  Replaced,
  /// It says nothing about the trace, which stays.
  PassedOver,
};

[[nodiscard]] inline bool is_steady(Outcome outcome) {
  return outcome == Outcome::Kept || outcome == Outcome::Covered;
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

  /// Moves to the trace's next pass with this key. Returns false if no trace foresees one.
  bool begin_pass(PassKey key);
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
  /// The sum of the non-model memory at each of that iteration's uses. It grows with the number of
  /// passes and with their sizes, so it tells whether two iterations did as much work.
  [[nodiscard]] double work() const { return work_; }
  /// Replaces the trace, between iterations. Null starts a new warm-up.
  void set_trace(std::shared_ptr<const Trace> trace);
  /// Follows a trace from an earlier run. It outlasts one departure, since a first iteration, which
  /// creates the optimizer's state, is unlike the others.
  void follow_saved_trace(std::shared_ptr<const Trace> trace);
  /// See `KnownTrace::amend`.
  void amend_trace(const std::function<void(Trace&)>& change) { known_.amend(change); }
  /// The trace of this generation, which may be a former one by now. Null if it is forgotten.
  [[nodiscard]] KnownTrace* find(std::int64_t generation);
  [[nodiscard]] bool timed() const { return known_.timed; }
  /// The periods that this iteration has begun.
  [[nodiscard]] std::int64_t period_count() const { return now_.period_count; }
  /// Changes when the trace's uses do.
  [[nodiscard]] std::int64_t generation() const { return known_.generation; }

  [[nodiscard]] const std::shared_ptr<const Trace>& trace() const { return known_.trace; }
  /// The place of the latest use in the trace (in warm-up, in the recording); -1 before the first.
  [[nodiscard]] std::int64_t index() const { return index_; }
  /// Whether the trace foresaw the latest use.
  [[nodiscard]] bool on_trace() const { return trace() && !lost_; }
  /// Counts the times that the index moved other than by one, which outdates every `next_use`.
  [[nodiscard]] std::int64_t jumps() const { return jumps_; }
  /// The first index after `index()` that uses `id`. It is past the end for the next iteration.
  [[nodiscard]] std::int64_t next_use(TensorId id) const;

 private:
  /// All that starts afresh with each iteration.
  struct Recording {
    Trace trace;
    std::vector<PassMark> passes;
    /// For each use, the index at which the trace foresaw it, or -1.
    std::vector<std::int32_t> places;
    std::int64_t group_start = 0;
    std::int64_t period_count = 0;
    std::int64_t leading_non_model_bytes = 0;
    /// The uses that were not the next one of the trace.
    std::int64_t surprises = 0;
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
    std::vector<PassMark> passes;
    std::int64_t streak = 0;
  };

  void follow(TensorId id);
  bool take_up_former_trace();
  /// Returns false, and gives the recording up, if it has no room for one more of something.
  bool has_room(std::size_t count);
  void finish_recording();
  Outcome judge(const Describe& describe);
  [[nodiscard]] bool covered() const;
  /// Whether the loop seems to have dropped the passes that this iteration left out for good.
  bool stays_short();
  KnownTrace learn(const Describe& describe);
  void remember(KnownTrace other);
  void raise_curve();
  void match_periods(Outcome outcome);
  void start_recording();

  std::int64_t most_uses_;
  KnownTrace known_;
  /// Traces with other passes, the most recently followed first.
  std::deque<KnownTrace> former_;
  Recording now_;
  std::vector<std::int32_t> traced_periods_;
  double work_ = 0;
  /// The handle of the recording's first use.
  std::int64_t first_handle_ = 0;
  std::int64_t index_ = -1;
  std::int64_t jumps_ = 0;
  std::int64_t generations_ = 0;
  ShortRun short_run_;
  std::int64_t shortenings_ = 0;
  TensorId previous_id_ = -1;
  bool lost_ = false;
  bool departed_ = false;
  bool saved_trace_ = false;
};

}  // namespace twinmem::detail
