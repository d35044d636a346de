#pragma once

#include <cstdint>
#include <iterator>
#include <optional>
#include <utility>

#include <absl/container/btree_map.h>
#include <absl/container/btree_set.h>

namespace twinmem::detail {

/// Cuts regions of memory or of a file into ranges. A request takes the smallest free range that is
/// large enough, and free neighbours join. A `Tag` stays with each range, and has `merge(other)`.
template <typename Tag>
class Ranges {
 public:
  struct Range {
    std::int64_t bytes = 0;
    /// The start of the region that it lies in.
    std::int64_t region = 0;
    bool free = true;
    Tag tag;
  };

  void add_region(std::int64_t start, std::int64_t bytes) { add_free(start, {bytes, start}); }
  /// All of it must be free.
  void remove_region(std::int64_t start) { remove_free(start); }

  /// Returns the start of the range.
  std::optional<std::int64_t> take(std::int64_t bytes) {
    const auto best = free_.lower_bound({bytes, 0});
    if (best == free_.end()) return std::nullopt;
    const std::int64_t start = best->second;
    Range range = remove_free(start);
    all_[start] = {bytes, range.region, false, range.tag};
    range.bytes -= bytes;
    if (range.bytes > 0) add_free(start + bytes, range);
    return start;
  }

  void give_back(std::int64_t start) {
    Range range = all_.at(start);
    all_.erase(start);
    const auto joins = [&](auto other) {
      return other->second.free && other->second.region == range.region;
    };
    const auto join = [&](std::int64_t other_start) {
      const Range other = remove_free(other_start);
      range.bytes += other.bytes;
      range.tag.merge(other.tag);
    };
    if (const auto after = all_.upper_bound(start); after != all_.end() && joins(after)) {
      join(after->first);
    }
    if (const auto after = all_.upper_bound(start);
        after != all_.begin() && joins(std::prev(after))) {
      start = std::prev(after)->first;
      join(start);
    }
    range.free = true;
    add_free(start, range);
  }

  [[nodiscard]] Range& at(std::int64_t start) { return all_.at(start); }
  /// By their starts.
  [[nodiscard]] const absl::btree_map<std::int64_t, Range>& all() const { return all_; }

 private:
  void add_free(std::int64_t start, const Range& range) {
    all_[start] = range;
    free_.emplace(range.bytes, start);
  }

  Range remove_free(std::int64_t start) {
    const Range range = all_.at(start);
    all_.erase(start);
    free_.erase({range.bytes, start});
    return range;
  }

  absl::btree_map<std::int64_t, Range> all_;
  /// Sizes and starts.
  absl::btree_set<std::pair<std::int64_t, std::int64_t>> free_;
};

}  // namespace twinmem::detail
