#pragma once

#include <cstdint>
#include <vector>

#include <twinmem/placement/detail/schedule/gaps.h>
#include <twinmem/placement/policy.h>

namespace twinmem::detail {

/// When a gap's tensor is off the device: in the periods [drop_at, fetch_at), counted as the gap's.
struct GapPlan {
  std::int32_t drop_at = 0;
  std::int32_t fetch_at = 0;
  /// When it is written back, if it leaves dirty.
  std::int32_t write_at = 0;

  /// It stays. Should it be missing after all, it is fetched at `fetch_at`.
  [[nodiscard]] bool kept() const { return drop_at >= fetch_at; }
};

/// A plan for every iteration that follows a trace.
struct Schedule {
  /// One for each gap. Empty when everything fits and there is nothing to plan.
  std::vector<GapPlan> plans;
  /// For each period, the bytes on the device. It is within the room, unless what is pinned is
  /// not.
  std::vector<std::int64_t> model_bytes;
};

enum class Effort : std::uint8_t {
  /// One likely plan, for a trace that may not last.
  Quick,
  /// The best of as many plans as take some tens of milliseconds.
  Search,
};

/// `room_bytes` is what each period allows for all of the trace's tensors, and `model_data_bytes`
/// for those that are no activations.
Schedule make_schedule(const Trace& trace, const Gaps& gaps,
                       const std::vector<std::int64_t>& room_bytes, Effort effort,
                       std::int64_t model_data_bytes = kNever);

}  // namespace twinmem::detail
