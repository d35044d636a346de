#include <algorithm>
#include <cmath>
#include <utility>

#include <absl/container/flat_hash_map.h>

#include <twinmem/tracer/detail/period_timer.h>

namespace twinmem::detail {
namespace {

/// Finished laps are read when this many events wait, so that a long iteration does not pile them
/// up.
constexpr std::size_t kMostPendingLaps = 1024;

/// A period that was skipped keeps its earlier time. If it has none, it gets that of the last
/// period that ended with the same two uses, which is its counterpart in another pass.
void put_times(Trace& trace, const std::vector<std::int32_t>& periods,
               const std::vector<double>& laps) {
  std::vector<std::size_t> ends;
  for (std::size_t i = 0; i < trace.uses.size(); ++i) {
    if (trace.uses[i].adjusts) ends.push_back(i);
  }
  trace.period_seconds.resize(trace.uses.size(), -1);
  for (std::size_t i = 0; i < laps.size(); ++i) {
    if (periods[i] < 0) continue;
    trace.period_seconds[ends[periods[i]]] = std::round(laps[i] * 1e9) / 1e9;
  }
  absl::flat_hash_map<std::pair<TensorId, TensorId>, double> by_last_uses;
  for (std::size_t i = 0; i < trace.uses.size(); ++i) {
    double& seconds = trace.period_seconds[i];
    if (!trace.uses[i].adjusts) {
      seconds = 0;
      continue;
    }
    double& similar = by_last_uses[{i == 0 ? -1 : trace.uses[i - 1].id, trace.uses[i].id}];
    seconds = similar = seconds < 0 ? similar : seconds;
  }
}

}  // namespace

void PeriodTimer::stop() {
  if (!running_) return;
  running_->stop();
  if (running_->pending_laps() >= kMostPendingLaps) running_->collect(false);
}

void PeriodTimer::start() {
  // Which trace an iteration follows is known only once it has begun.
  if (list_.period_count() == 1 && !list_.timed()) {
    running_ = std::make_unique<Stopwatch>(streams_, Stream::Compute);
  }
  if (running_) running_->start();
}

void PeriodTimer::end_iteration(Outcome outcome) {
  // Times that have arrived since the last look would be lost when the new laps take their place.
  collect(false);
  std::unique_ptr<Stopwatch> laps = std::move(running_);
  if (!laps || outcome == Outcome::PassedOver || list_.timed()) return;
  laps->stop();
  finished_ = std::move(laps);
  finished_periods_ = list_.traced_periods();
  finished_generation_ = list_.generation();
  list_.find(finished_generation_)->timed = confirms_trace(outcome);
  collect(false);
}

void PeriodTimer::collect(bool wait) {
  KnownTrace* const known = list_.find(finished_generation_);
  if (known == nullptr) finished_.reset();
  if (!finished_ || !finished_->collect(wait)) return;
  std::vector<double> laps = std::move(finished_->lap_seconds());
  finished_.reset();
  // The last group has no lap if no adjustment followed it.
  if (laps.size() + 1 == finished_periods_.size()) laps.push_back(0);
  if (laps.size() != finished_periods_.size()) return;
  // Packing may have merged periods since they were timed.
  const auto periods = std::ranges::count(known->trace->uses, true, &TensorUse::adjusts);
  if (std::ranges::max(finished_periods_) >= periods) return;
  known->amend([&](Trace& trace) {
    put_times(trace, finished_periods_, laps);
    trace.h2d_bytes_per_second = std::round(streams_.bytes_per_second(Stream::ToDevice));
    trace.d2h_bytes_per_second = std::round(streams_.bytes_per_second(Stream::ToHost));
  });
}

}  // namespace twinmem::detail
