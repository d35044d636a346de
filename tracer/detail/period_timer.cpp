#include <algorithm>
#include <cmath>

#include <twinmem/tracer/detail/period_timer.h>

namespace twinmem::detail {
namespace {

/// Finished laps are read when this many events wait, so that a long iteration does not pile them
/// up.
constexpr std::size_t kLapsBeforeCollecting = 1024;

}  // namespace

PeriodTimer::PeriodTimer(Streams& streams, ComputeList& list)
    : streams_(streams),
      list_(list),
      running_(std::make_unique<Stopwatch>(streams, Stream::Compute)) {}

void PeriodTimer::stop() {
  if (!running_) return;
  running_->stop();
  if (running_->pending_laps() >= kLapsBeforeCollecting) running_->collect(false);
}

void PeriodTimer::start() {
  if (running_) running_->start();
}

void PeriodTimer::end_iteration(bool kept) {
  // Times that have arrived since the last look would be lost when the new laps take their place.
  collect(false);
  if (running_ && list_.trace()) {
    running_->stop();
    finished_ = std::move(running_);
    finished_generation_ = list_.generation();
    if (kept) timed_generation_ = list_.generation();
  }
  collect(false);
  running_ = timed_generation_ == list_.generation()
                 ? nullptr
                 : std::make_unique<Stopwatch>(streams_, Stream::Compute);
}

void PeriodTimer::collect(bool wait) {
  if (finished_ && finished_generation_ != list_.generation()) finished_.reset();
  if (!finished_ || !finished_->collect(wait)) return;
  const std::vector<double> laps = std::move(finished_->lap_seconds());
  finished_.reset();
  const auto& uses = list_.trace()->uses;
  const auto periods =
      std::count_if(uses.begin(), uses.end(), [](const auto& use) { return use.adjusts; });
  // The last group has no lap if no adjustment followed it.
  if (std::ssize(laps) != periods && std::ssize(laps) != periods - 1) return;
  list_.amend_trace([&](Trace& trace) {
    trace.period_seconds.assign(trace.uses.size(), 0);
    auto lap = laps.begin();
    for (std::size_t i = 0; i < trace.uses.size() && lap != laps.end(); ++i) {
      if (trace.uses[i].adjusts) trace.period_seconds[i] = std::round(*lap++ * 1e9) / 1e9;
    }
    trace.h2d_bytes_per_second = std::round(streams_.bytes_per_second(Stream::ToDevice));
    trace.d2h_bytes_per_second = std::round(streams_.bytes_per_second(Stream::ToHost));
  });
}

}  // namespace twinmem::detail
