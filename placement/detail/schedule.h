#pragma once

#include <cstdint>
#include <vector>

#include <twinmem/placement/policy.h>

namespace twinmem::detail {

/// The stretch between a tensor's release and its next use, in periods. It may run into the next
/// iteration, so `from`, `to`, `drop_at` and `fetch_at` count on past the last period.
struct PlannedGap {
  TensorId id = 0;
  std::int64_t bytes = 0;
  /// The tensor is unpinned in [from, to).
  std::int64_t from = 0;
  std::int64_t to = 0;
  /// The index of the use that ends the gap, within an iteration.
  std::int64_t next_use = 0;
  /// The use that opens the gap wrote the tensor.
  bool written = false;
  /// The payload is freed at `to`, so it need not come back.
  bool dies = false;

  /// The plan: the tensor is off the device in [drop_at, fetch_at) unless it is kept. A kept tensor
  /// that is missing after all is fetched at `fetch_at` too.
  bool kept = false;
  std::int64_t drop_at = 0;
  std::int64_t fetch_at = 0;
};

/// A plan for every iteration that follows a trace. It keeps model data within the room of each
/// period.
struct Schedule {
  std::int64_t period_count = 0;
  /// For each use, its period.
  std::vector<std::int64_t> period_of;
  /// For each use, the gap that it ends. Empty when everything fits and there is nothing to plan.
  std::vector<PlannedGap> gaps;
};

Schedule make_schedule(const Trace& trace, const PlacementLimits& limits);

}  // namespace twinmem::detail
