#pragma once

#include <cstdint>
#include <vector>

#include <twinmem/placement/detail/schedule/gaps.h>

namespace twinmem::detail {

/// Bytes that no sequence of moves can stay under, on average over the iterations of a long run.
/// `free_bytes` is each period's room beside what it pins, and not negative.
std::int64_t least_move_volume(const Gaps& gaps, const std::vector<std::int64_t>& free_bytes);

}  // namespace twinmem::detail
