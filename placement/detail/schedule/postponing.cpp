#include <algorithm>
#include <limits>

#include <twinmem/placement/detail/schedule/postponing.h>

namespace twinmem::detail {
namespace {

/// A postponed write-back is in time even if it takes this many times as long as planned.
constexpr double kCaution = 2;

}  // namespace

std::vector<std::int64_t> count_fetches(const std::vector<Absence>& absences,
                                        std::int32_t periods) {
  SpanSum under_way(periods);
  for (const Absence& absence : absences) {
    if (!absence.dies) under_way.add(absence.fetch_at, absence.to + 1, 1);
  }
  return std::move(under_way).totals();
}

void postpone_write_backs(std::vector<Absence>& absences, const std::vector<std::int64_t>& fetches,
                          const Pace& pace) {
  // Over two iterations: when each period starts if compute never waits, and the next with no
  // fetch.
  const auto periods = static_cast<std::int32_t>(fetches.size());
  std::vector<double> starts(2 * periods + 1);
  for (std::int32_t period = 0; period < 2 * periods; ++period) {
    starts[period + 1] = starts[period] + pace.seconds[period % periods];
  }
  std::vector<std::int32_t> next_quiet(2 * periods + 1, 2 * periods);
  for (std::int32_t period = 2 * periods - 1; period >= 0; --period) {
    next_quiet[period] = fetches[period % periods] == 0 ? period : next_quiet[period + 1];
  }

  const std::vector<Absence*> queue = write_back_order(absences, periods);
  // The link serves them in order, so each must also leave time for those after it.
  double latest = std::numeric_limits<double>::infinity();
  for (int lap = 0; lap < 2; ++lap) {
    for (auto at = queue.rbegin(); at != queue.rend(); ++at) {
      Absence& absence = **at;
      latest = std::min(latest, starts[absence.drop_at]) -
               kCaution * pace.d2h.seconds_for(absence.bytes);
      const auto too_late = std::upper_bound(starts.begin() + absence.from + 1,
                                             starts.begin() + next_quiet[absence.from] + 1, latest);
      absence.write_at = static_cast<std::int32_t>(too_late - starts.begin() - 1);
    }
    latest += starts[periods];
  }
}

}  // namespace twinmem::detail
