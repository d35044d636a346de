#pragma once

#include <cstdint>
#include <vector>

#include <twinmem/placement/detail/schedule/timing.h>

namespace twinmem::detail {

/// A way to order gaps by the traffic that keeping them saves, for the room and the time that they
/// take.
struct Ranking {
  /// Gaps whose worth differs by less than one of these steps count as equal.
  double steps_per_doubling = 0;
  /// Worth grows by this power of the size. A large tensor needs much room to move behind compute.
  double size_exponent = 0;
  /// A write-back is saved only if all the gaps up to the next write are kept. Each may still be
  /// credited with the whole saving, or with its share.
  bool whole_write_back = false;
  /// If not zero, each gap's worth is changed at random, by up to half.
  std::uint32_t shuffle_seed = 0;
};

struct Plan {
  std::vector<Absence> absences;
  /// What each period has left beside the kept gaps.
  std::vector<std::int64_t> room_bytes;
  double seconds = 0;
  std::int64_t moved_bytes = 0;
  std::int64_t copies = 0;
};

/// Makes a plan in three steps. Gaps are kept in a ranking's order while they fit, leaving some
/// headroom. The copies of the others are timed against compute. Whatever room those did not need
/// keeps more gaps.
class PlanMaker {
 public:
  using Order = std::vector<std::uint32_t>;

  /// For each period: its room beside what it pins, and what keeping every gap would take of that.
  /// All arguments must outlive the maker.
  PlanMaker(const Gaps& gaps, const std::vector<std::int64_t>& free_bytes,
            const std::vector<std::int64_t>& held_bytes, const Pace& pace);

  [[nodiscard]] Order order(const Ranking& ranking) const;
  /// See `time_absences` for `write_back_share`.
  [[nodiscard]] Plan plan(const Order& order, std::int64_t headroom_bytes,
                          double write_back_share) const;
  /// About the size of the group to which the median byte used belongs.
  [[nodiscard]] std::int64_t typical_group_bytes() const { return typical_group_bytes_; }

 private:
  template <typename Visit>
  void each_until_next_write(std::int32_t first, Visit visit) const;
  /// For each period of two iterations, how many before it overflow with this headroom.
  [[nodiscard]] std::vector<std::int32_t> count_overflows(std::int64_t headroom_bytes) const;
  [[nodiscard]] std::vector<bool> keep(const Order& order, std::int64_t headroom_bytes) const;
  bool keep_more(const Order& order, const Plan& plan, std::vector<bool>& kept) const;
  [[nodiscard]] Plan timed(const std::vector<bool>& kept, double write_back_share) const;

  const std::vector<Gap>& gaps_;
  std::int32_t periods_;
  const std::vector<std::int64_t>& free_;
  const std::vector<std::int64_t>& held_;
  const Pace& pace_;
  std::int64_t typical_group_bytes_ = 0;
};

}  // namespace twinmem::detail
