#include <algorithm>
#include <chrono>
#include <vector>

#include <twinmem/runtime/detail/optim/cpu_share_tuner.h>
#include <twinmem/runtime/detail/optim/kernels/cpu_threads.h>
#include <twinmem/runtime/detail/optim/kernels/kernels.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/host/memory.h>

namespace twinmem::detail {
namespace {

/// Below this much state on the link in an iteration, the CPU has nothing to gain.
constexpr std::int64_t kLeastStreamedBytes = std::int64_t{64} << 20;
/// More than any cache holds.
constexpr std::int64_t kMostSampleElements = std::int64_t{48} << 20;

template <typename T>
std::unique_ptr<T[]> filled(std::int64_t count, T value) {
  constexpr std::int64_t kPart = 1 << 20;
  auto values = std::make_unique_for_overwrite<T[]>(count);
  for_each_part(count / kPart + 1, [&](std::int64_t part) {
    std::fill(values.get() + part * kPart, values.get() + std::min(count, (part + 1) * kPart),
              value);
  });
  return values;
}

}  // namespace

double measure_cpu_update_rate(std::int64_t count) {
  constexpr std::uint16_t kOne = 0x3F80;
  const auto weight = filled(count, kOne);
  const auto gradient = filled(count, kOne);
  const auto remainder = filled<std::int16_t>(count, 0);
  const auto exp_avg = filled(count, 1.0F);
  const auto exp_avg_sq = filled(count, 1.0F);
  const Verdict verdict;
  const std::int64_t step = 1;
  const UpdateJob job{weight.get(),
                      gradient.get(),
                      remainder.get(),
                      exp_avg.get(),
                      exp_avg_sq.get(),
                      count,
                      0,
                      Format::Bf16,
                      Format::Bf16,
                      Format::Fp32,
                      {1e-3, 0.9, 0.999, 1e-8},
                      &verdict,
                      &step};
  std::array<double, 3> seconds{};
  for (double& lap : seconds) {
    const auto start = std::chrono::steady_clock::now();
    cpu_kernels().update(job);
    lap = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(seconds.begin(), seconds.end());
  return static_cast<double>(count) / seconds[1];
}

void CpuShareTuner::after_step(Engine& engine, std::int64_t elements, std::int64_t link_bytes) {
  if (search_.finished()) return;
  const std::int64_t iteration = engine.accounts().current().iteration;
  // More slack means a new plan, whose first iterations say nothing of the share.
  const PlacementLimits limits = engine.limits();
  if (limits.slack_bytes - std::exchange(slack_bytes_, limits.slack_bytes) >
      limits.capacity_bytes / 256) {
    first_iteration_ = std::max(first_iteration_, iteration);
    timing_.reset();
  }
  if (timing_ && timing_->iteration < 0) {
    timing_->updates.stop();
    timing_->step.stop();
    timing_->iteration = iteration;
  } else if (timing_) {
    if (!timing_->updates.collect(false) || !timing_->step.collect(false)) return;
    read_timing(engine, elements, link_bytes);
    timing_.reset();
  } else {
    const auto& history = engine.accounts().history();
    // The last times bring the last plan, and the iteration that changes over to it moves far more
    // than the others. That must be the one now ending, at the latest.
    if (history.empty() || !engine.times_settled()) return;
    const IterationStats& last = history.back();
    const std::int64_t streamed =
        last.h2d_bytes_by_kind[static_cast<std::size_t>(TensorKind::OptimizerState)];
    if (!last.steady || last.iteration < first_iteration_ ||
        (search_.share() == 0 && streamed < kLeastStreamedBytes))
      return;
    timing_ = std::make_unique<Timing>(engine.device().state());
    timing_->step.start();
    timing_->updates.start();
  }
}

void CpuShareTuner::after_updates() {
  if (timing_) timing_->updates.stop();
}

void CpuShareTuner::read_timing(Engine& engine, std::int64_t elements, std::int64_t link_bytes) {
  const auto& history = engine.accounts().history();
  const auto timed = std::find_if(
      history.rbegin(), history.rend(),
      [&](const IterationStats& stats) { return stats.iteration == timing_->iteration; });
  const double link_rate = timing_->device->streams().bytes_per_second(Stream::ToDevice);
  if (timed == history.rend() || !timed->steady || link_rate == 0) return;
  if (cpu_rate_ == 0) {
    cpu_rate_ = measure_cpu_update_rate(std::max<std::int64_t>(
        1, std::min({kMostSampleElements, elements, available_host_bytes() / 64})));
  }
  const CpuShareSample sample{.step_seconds = timing_->step.lap_seconds().at(0),
                              .update_seconds = timing_->updates.lap_seconds().at(0),
                              .stall_seconds = timed->stall_seconds(),
                              .link_seconds = static_cast<double>(link_bytes) / link_rate,
                              .cpu_seconds = static_cast<double>(elements) / cpu_rate_};
  const double tried = search_.share();
  search_.record(sample);
  log(LogLevel::Info, "with ", tried, " of the updates on the CPU, a step took ",
      sample.step_seconds, " s, its updates ", sample.update_seconds, " s and its stalls ",
      sample.stall_seconds, " s. The share is now ", search_.share());
  // The next step is the first at the new share, and its updates come in the iteration after it.
  first_iteration_ = engine.accounts().current().iteration + 2;
}

}  // namespace twinmem::detail
