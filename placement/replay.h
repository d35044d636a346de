#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <twinmem/placement/policies.h>
#include <twinmem/stateful_tensor/size.h>

namespace twinmem {

/// With neither limit, those that the trace was recorded under hold. With one, the other is lifted.
struct ReplayOptions {
  /// A fraction is of the traced device's memory.
  std::optional<Size> memory_limit;
  std::optional<Size> model_data_limit;
  /// Replaces the traced rate of the link, in both directions.
  std::optional<double> bytes_per_second;
  /// Whether to fill in `ReplayResult::timeline`.
  bool timeline = false;
};

/// What happened when in one iteration, in seconds from its start.
struct Timeline {
  struct Span {
    TensorId id = 0;
    double start_seconds = 0;
    double end_seconds = 0;
  };
  struct Period {
    /// Its compute, after any stall.
    double start_seconds = 0;
    double end_seconds = 0;
    std::int64_t model_bytes = 0;
    /// All other device memory, with the activations that are placed.
    std::int64_t non_model_bytes = 0;
  };

  std::vector<Period> periods;
  /// The copies that the iteration ordered. The last ones may end after it.
  std::vector<Span> fetches;
  std::vector<Span> write_backs;
  /// Compute waited for a copy of this tensor.
  std::vector<Span> stalls;
  /// The tensor held device memory.
  std::vector<Span> residency;
};

/// A steady iteration, with the names of `IterationStats`. If the layout returns only after several
/// iterations, or the trace has recent iterations that differ, these are their mean and their
/// peaks.
struct ReplayResult {
  /// False if the layout never repeated, as under a random policy. The figures are then those of
  /// the last iterations.
  bool steady = false;
  std::int64_t h2d_bytes = 0;
  std::int64_t d2h_bytes = 0;
  std::int64_t move_volume = 0;
  std::array<std::int64_t, kTensorKindCount> h2d_bytes_by_kind{};
  std::array<std::int64_t, kTensorKindCount> d2h_bytes_by_kind{};
  std::int64_t evictions = 0;
  std::int64_t peak_model_bytes = 0;
  std::int64_t peak_device_bytes = 0;
  double stall_seconds = 0;
  /// The traced compute time plus the stalls.
  double step_seconds = 0;
  /// It has all of the trace's passes, at the traced size.
  Timeline timeline;
};

/// Runs a trace through a manager's own decision code on a virtual clock, until its iterations
/// repeat. Throws OutOfMemoryError if the policy cannot keep the limits, and PolicyError if it
/// fails.
TWINMEM_API ReplayResult replay(const std::shared_ptr<const Trace>& trace,
                                const PolicyChoice& policy = "auto",
                                const ReplayOptions& options = {});

/// A move volume that no policy's steady iteration can stay under. Throws OutOfMemoryError if the
/// tensors that one period pins exceed the limits.
TWINMEM_API std::int64_t lower_bound_bytes(const Trace& trace, const ReplayOptions& options = {});

/// The limits that `options` come to for this trace.
TWINMEM_API PlacementLimits replay_limits(const Trace& trace, const ReplayOptions& options = {});

}  // namespace twinmem
