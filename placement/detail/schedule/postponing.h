#pragma once

#include <cstdint>
#include <vector>

#include <twinmem/placement/detail/schedule/timing.h>

namespace twinmem::detail {

/// For each period, how many fetches are under way.
std::vector<std::int64_t> count_fetches(const std::vector<Absence>& absences, std::int32_t periods);

/// Both directions of the link draw on the host's memory, so a write-back slows the fetches beside
/// it. This sets each `write_at` to the first period with no fetch, or sooner if the drop needs
/// that.
void postpone_write_backs(std::vector<Absence>& absences, const std::vector<std::int64_t>& fetches,
                          const Pace& pace);

}  // namespace twinmem::detail
