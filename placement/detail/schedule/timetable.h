#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <twinmem/placement/detail/schedule/schedule.h>

namespace twinmem::detail {

enum class MoveKind : std::uint8_t { WriteBack, Drop, Fetch };

struct PlannedMove {
  TensorId id = 0;
  MoveKind kind = MoveKind::Fetch;
};

/// A schedule, with its moves listed by the period at whose start they are ordered.
class Timetable {
 public:
  /// The arguments are those of `make_schedule`.
  Timetable(const Trace& trace, std::shared_ptr<const Gaps> traced_gaps,
            const std::vector<std::int64_t>& room_bytes, Effort effort,
            std::int64_t model_data_bytes);

  [[nodiscard]] std::span<const PlannedMove> moves_in(std::int32_t period) const {
    return {moves_.begin() + first_move_[period], moves_.begin() + first_move_[period + 1]};
  }
  [[nodiscard]] std::int32_t after(std::int32_t period) const {
    return period + 1 == gaps->period_count ? 0 : period + 1;
  }

  std::shared_ptr<const Gaps> gaps;
  Schedule schedule;

 private:
  std::vector<PlannedMove> moves_;
  std::vector<std::int32_t> first_move_;
};

}  // namespace twinmem::detail
