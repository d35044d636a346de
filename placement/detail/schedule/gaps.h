#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include <twinmem/tracer/trace.h>

namespace twinmem::detail {

/// The stretch between a tensor's release and its next use. Iterations repeat, so it may run into
/// the next one: `from` lies within an iteration, and `to` counts on past its last period.
struct Gap {
  std::int64_t bytes = 0;
  TensorId id = 0;
  /// The tensor exists and is unpinned in the periods [from, to).
  std::int32_t from = 0;
  std::int32_t to = 0;
  /// The same tensor's next gap.
  std::int32_t next = 0;
  /// The use that opens the gap wrote the tensor.
  bool written = false;
  /// The payload is freed at `to`, so it need not come back.
  bool dies = false;
};

/// A trace as planning sees it: what each period pins, and the gaps, which are all that can be
/// chosen.
struct Gaps {
  explicit Gaps(const Trace& trace);

  std::int32_t period_count = 0;
  /// For each use, its period and the gap that it ends.
  std::vector<std::int32_t> period_of;
  std::vector<Gap> gaps;
  /// For each period. The fixed bytes count as pinned.
  std::vector<std::int64_t> pinned_bytes;
  std::vector<std::int64_t> non_model_bytes;
};

/// Adds up amounts that each cover a span of a repeating iteration's periods.
class SpanSum {
 public:
  explicit SpanSum(std::int32_t period_count) : steps_(period_count + 1) {}

  /// The span starts in the first or second iteration, and is at most one iteration long.
  void add(std::int32_t from, std::int32_t to, std::int64_t amount) {
    const auto count = static_cast<std::int32_t>(steps_.size() - 1);
    const std::int32_t lap = from >= count ? count : 0;
    steps_[from - lap] += amount;
    if (to - lap > count) {
      steps_[0] += amount;
      to -= count;
    }
    steps_[to - lap] -= amount;
  }

  [[nodiscard]] std::vector<std::int64_t> totals() &&;

 private:
  std::vector<std::int64_t> steps_;
};

/// One direction of the link on a virtual clock. It serves copies first come, first served.
struct Link {
  /// For a trace that has no measured rate: PCIe 5 x16.
  static constexpr double kDefaultBytesPerSecond = 50e9;
  /// What a copy takes beyond its bytes.
  static constexpr double kSecondsPerCopy = 3e-6;

  /// A direction in which nothing was copied is taken to be as fast as the other.
  Link(double measured, double other)
      : bytes_per_second(measured > 0 ? measured
                         : other > 0  ? other
                                      : kDefaultBytesPerSecond) {}

  [[nodiscard]] double seconds_for(std::int64_t bytes) const {
    return kSecondsPerCopy + static_cast<double>(bytes) / bytes_per_second;
  }
  /// Queues a copy, and returns when it ends.
  double copy(double now, std::int64_t bytes) {
    return busy_until = std::max(now, busy_until) + seconds_for(bytes);
  }

  double bytes_per_second;
  double busy_until = 0;
};

}  // namespace twinmem::detail
