#pragma once

#include <cstdint>

#include <absl/functional/function_ref.h>

#include <twinmem/stateful_tensor/export.h>

namespace twinmem::detail {

/// The slack that a GPU's runtime starts with, if its allocator can reach `usable_bytes`.
TWINMEM_API std::int64_t first_slack_bytes(std::int64_t usable_bytes);

/// The slack is the part of a GPU's cap that plans leave free, because the allocator's free memory
/// is fragmented. It starts small, and grows when steady iterations show strain: flushes of the
/// allocator's cache, or events that cost as much. It shrinks again after a long calm, and starts
/// afresh when the cap changes.
class Slack {
 public:
  /// Call it between iterations, with the strain since the last call. `reachable_bytes` asks the
  /// driver how much of the card the allocator could hold, and is called only when that matters.
  void update(std::int64_t cap_bytes, std::int64_t strain, bool steady,
              absl::FunctionRef<std::int64_t()> reachable_bytes);

  /// The next `update` asks the driver.
  void distrust_reach() { reach_is_stale_ = true; }

  /// The cap, or less if the CUDA context and other processes leave less.
  [[nodiscard]] std::int64_t usable_bytes() const { return usable_bytes_; }
  /// The part of `usable_bytes` that is left for fragmentation.
  [[nodiscard]] std::int64_t bytes() const;

 private:
  std::int64_t cap_bytes_ = 0;
  std::int64_t usable_bytes_ = 0;
  double fraction_ = 0;
  /// The steady iterations since the last strain or change, and how many it takes to shrink.
  std::int64_t calm_ = 0;
  std::int64_t patience_ = 0;
  bool has_shrunk_ = false;
  bool reach_is_stale_ = false;
};

}  // namespace twinmem::detail
