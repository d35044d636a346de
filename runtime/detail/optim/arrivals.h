#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <utility>

namespace twinmem::detail {

/// Counts how often backward delivers a weight's gradient in a step, to tell which time is the
/// last.
class Arrivals {
 public:
  /// Counts one, and returns whether it may be the step's last.
  bool add() { return ++count_ >= expected_; }

  void end_step() {
    const std::int64_t count = std::exchange(count_, 0);
    const bool changed = std::exchange(previous_, count).value_or(count) != count;
    changes_ = static_cast<std::uint16_t>(changes_ << 1 | (changed ? 1 : 0));
    least_ = changes_ == 0 ? count : std::min(least_, count);
    if (std::popcount(changes_) > kChangesOfOneOddStep) {
      expected_ = least_;
    } else if (!changed) {
      expected_ = count;
    }
  }

 private:
  /// One odd step, such as the last of an epoch, leaves the expectation as it is.
  static constexpr int kChangesOfOneOddStep = 2;

  std::int64_t count_ = 0;
  std::int64_t expected_ = 0;
  std::optional<std::int64_t> previous_;
  /// The least count since the counts began to vary.
  std::int64_t least_ = 0;
  /// A bit for each of the last steps whose count differed from the one before.
  std::uint16_t changes_ = 0;
};

}  // namespace twinmem::detail
