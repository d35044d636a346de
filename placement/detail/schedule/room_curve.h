#pragma once

#include <cstdint>
#include <vector>

namespace twinmem::detail {

/// Free bytes in each period of an iteration that repeats. A span [from, to) lies within two
/// iterations, is at most one long, and wraps around. Each call is O(log n).
class RoomCurve {
 public:
  explicit RoomCurve(const std::vector<std::int64_t>& free_bytes);

  /// Takes `bytes` throughout the span if they are free throughout, and returns whether they were.
  bool take(std::int32_t from, std::int32_t to, std::int64_t bytes);

 private:
  /// `least` is the minimum below a node, with the node's own `added` but none of its ancestors'.
  struct Node {
    std::int64_t least = 0;
    std::int64_t added = 0;
  };

  [[nodiscard]] std::int64_t least(std::int32_t from, std::int32_t to) const;
  void add(std::int32_t from, std::int32_t to, std::int64_t bytes);

  std::int32_t count_;
  /// A leaf at each end belongs to no period, so that every span has a leaf on both sides.
  std::uint32_t leaves_;
  std::vector<Node> nodes_;
};

}  // namespace twinmem::detail
