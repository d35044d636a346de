#pragma once

#include <cstdint>
#include <vector>

namespace twinmem::detail {

/// Free bytes in each period of an iteration that repeats. A span [from, to) may start before zero
/// or end past the last period, and wraps around. Each call is O(log n).
class RoomCurve {
 public:
  explicit RoomCurve(const std::vector<std::int64_t>& free_bytes);

  void take(std::int64_t from, std::int64_t to, std::int64_t bytes);
  /// The end of the longest span [from, end) within [from, to) that has `bytes` free throughout.
  [[nodiscard]] std::int64_t reach_forward(std::int64_t from, std::int64_t to,
                                           std::int64_t bytes) const;
  /// The start of the longest span [start, to) within [from, to) that has `bytes` free throughout.
  [[nodiscard]] std::int64_t reach_back(std::int64_t from, std::int64_t to,
                                        std::int64_t bytes) const;

 private:
  /// `least` is the minimum below a node, with the node's own `added` but none of its ancestors'.
  struct Node {
    std::int64_t least = 0;
    std::int64_t added = 0;
  };
  struct Search {
    std::int64_t from;
    std::int64_t to;
    bool backward;
  };

  void add(std::int64_t from, std::int64_t to, std::int64_t bytes);
  /// The first (or last) period of the search with less than `bytes` free, or -1.
  [[nodiscard]] std::int64_t find_short(const Search& search, std::int64_t bytes, std::int64_t node,
                                        std::int64_t low, std::int64_t high) const;
  [[nodiscard]] std::int64_t lap_start(std::int64_t period) const;

  std::int64_t count_;
  std::int64_t leaves_;
  std::vector<Node> nodes_;
};

}  // namespace twinmem::detail
