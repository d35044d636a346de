#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include <twinmem/stateful_tensor/tensor_state.h>

namespace twinmem {

/// The `next_use` of a tensor for which no use is known.
inline constexpr std::int64_t kNever = std::numeric_limits<std::int64_t>::max();

enum class Access : std::uint8_t {
  Read,
  Write,
  /// The tensor comes into being on the device, as a gradient does. It needs room but no copy.
  Create,
};
inline constexpr std::size_t kAccessCount = 3;

/// "read".
TWINMEM_API std::string_view to_string(Access access);

/// One entry of the compute list.
struct TensorUse {
  TensorId id = 0;
  Access access = Access::Read;
  /// The layout was adjusted after this use. The uses since the previous adjustment form a group,
  /// and the time until the next one is that group's period.
  bool adjusts = false;
  /// The first index at which the tensor is no longer pinned by this use.
  std::int64_t released_at = 0;

  bool operator==(const TensorUse&) const = default;
};

/// A payload that went away just before the use at `index`, as a gradient does in `zero_grad`.
struct TensorFree {
  TensorId id = 0;
  std::int64_t index = 0;

  bool operator==(const TensorFree&) const = default;
};

struct TracedTensor {
  std::string name;
  TensorKind kind = TensorKind::Other;
  /// Zero for an id that held no payload in the iteration. For an activation, the most seen.
  std::int64_t bytes = 0;
  /// For a pack, the small tensors that were packed into it. They have no uses of their own.
  std::vector<TensorId> members;
  /// For an activation that is a kept result, the recomputation that it saves. Otherwise zero.
  double saves_seconds = 0;

  bool operator==(const TracedTensor&) const = default;
};

enum class PassKind : std::uint8_t {
  /// Uses that come before an iteration's first forward, as those of a save do.
  Outside,
  /// A forward without gradients.
  Inference,
  /// A forward with gradients, and its backward.
  Training,
  /// Uses between a backward and the next forward or step, as those of clipping are.
  AfterBackward,
  Step
};
inline constexpr std::size_t kPassKindCount = 5;

/// "after_backward".
TWINMEM_API std::string_view to_string(PassKind kind);

/// A part of an iteration that other iterations may have more or fewer of.
struct TracedPass {
  PassKind kind = PassKind::Outside;
  /// The module whose forward opened it. It is empty for the model itself.
  std::string module;
  /// The index of its first use.
  std::int64_t start = 0;

  bool operator==(const TracedPass&) const = default;
};

/// One of a trace's passes, as an iteration ran it.
struct TakenPass {
  /// An index into the trace's passes.
  std::int32_t pass = 0;
  /// Zero for a batch as large as the traced one. It rises as the batch takes less memory.
  std::int32_t size_class = 0;

  bool operator==(const TakenPass&) const = default;
};
inline constexpr std::int32_t kSizeClassCount = 5;

/// The limits that a trace was recorded under. Each is `kNever` if there was none.
struct TracedLimits {
  /// The device's whole memory, of which a limit may be a fraction.
  std::int64_t device_bytes = kNever;
  std::int64_t memory_limit_bytes = kNever;
  std::int64_t model_data_limit_bytes = kNever;
  /// The part of the memory limit that was left for the allocator's fragmentation.
  std::int64_t slack_bytes = 0;

  bool operator==(const TracedLimits&) const = default;
};

/// What one iteration used, and in what order. It is a hint: no result depends on it.
struct Trace {
  /// Indexed by id.
  std::vector<TracedTensor> tensors;
  /// The compute list.
  std::vector<TensorUse> uses;
  std::vector<TensorFree> frees;
  /// For each use, the peak of device memory outside `tensors` in its group's period.
  std::vector<std::int64_t> non_model_bytes;
  /// For each use that adjusts, the compute time of its period without stalls; zero for the others.
  /// Empty until the times are known.
  std::vector<double> period_seconds;
  /// Model data that never leaves the device, such as a module's buffers.
  std::int64_t fixed_bytes = 0;
  /// Zero when not measured.
  double h2d_bytes_per_second = 0;
  double d2h_bytes_per_second = 0;
  /// For replay. A policy finds the limits that hold now in its context.
  TracedLimits limits;
  /// Backward ran parts of the forward again, as activation checkpointing makes it do.
  bool recomputes = false;
  /// Empty unless the policy follows passes.
  std::vector<TracedPass> passes;
  /// For replay: the passes that each of the latest iterations took. It is empty if the loop
  /// repeats the whole trace.
  std::vector<std::vector<TakenPass>> recent;

  bool operator==(const Trace&) const = default;
};

}  // namespace twinmem
