#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include <twinmem/tracer/trace.h>

// Note [Size classes]
// ~~~~~~~~~~~~~~~~~~~
// A trace has the most memory that each period ever took, so a plan for it wastes room on a smaller
// batch. No shape says how much memory a batch will take, but its first layers do. Each forward has
// a *probe*: its first period that takes a noticeable amount. What that period really took puts the
// pass in a *size class*, and the rest of the pass follows that class's copy of the trace, which
// has a plan of its own.
//
// A copy starts as the trace with its activations scaled down, and is raised to whatever the passes
// of its class turn out to take. So where the first layers say nothing of the later ones, the
// copies soon equal the trace, and nothing is lost.
namespace twinmem::detail {

using ChangeTrace = std::function<void(Trace&)>;

/// What the limits leave for all memory, and for model data.
struct RoomLimits {
  std::int64_t all_bytes = kNever;
  std::int64_t model_data_bytes = kNever;

  bool operator==(const RoomLimits&) const = default;
};

/// The uses of a pass are [first, second).
std::pair<std::int64_t, std::int64_t> uses_of_pass(const Trace& trace, std::size_t pass);
/// The trace for the largest batch of a size class.
Trace scaled_to(const Trace& trace, std::int32_t size_class);
/// Replaces `trace` by a changed copy, since others may be reading it.
void amend(std::shared_ptr<const Trace>& trace, const ChangeTrace& change);

/// The copies of one trace for smaller batches. See Note [Size classes].
class SizeClasses {
 public:
  SizeClasses() = default;
  /// It has no probes if a smaller batch would leave no more room for model data.
  SizeClasses(const Trace& trace, const RoomLimits& limits);

  /// Whether the trace has grown, or the limits have changed, enough to start again.
  [[nodiscard]] bool outdated(const Trace& trace, const RoomLimits& limits) const;
  /// The index of the use that opens the pass's probe, or `kNever`.
  [[nodiscard]] std::int64_t probe_of(std::size_t pass) const;
  /// The highest class that allows `non_model_bytes` at `index`. This makes its copy.
  std::int32_t classify(const Trace& trace, std::int64_t index, std::int64_t non_model_bytes);
  /// Null for class 0, and for a class that no pass has had.
  [[nodiscard]] const std::shared_ptr<const Trace>& copy(std::int32_t size_class) const {
    return copies_.at(size_class);
  }
  void amend_copy(std::int32_t size_class, const ChangeTrace& change);

 private:
  [[nodiscard]] std::shared_ptr<const Trace> make_copy(const Trace& trace,
                                                       std::int32_t size_class) const;

  RoomLimits limits_;
  std::int64_t floor_bytes_ = 0;
  std::int64_t peak_bytes_ = -1;
  std::vector<std::int64_t> probes_;
  std::array<std::shared_ptr<const Trace>, kSizeClassCount> copies_;
};

}  // namespace twinmem::detail
