#include <algorithm>
#include <chrono>
#include <cmath>
#include <vector>

#include <twinmem/runtime/detail/optim/cpu_share_tuner.h>
#include <twinmem/runtime/detail/optim/kernels/cpu_loops.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/host/memory.h>

namespace twinmem::detail {
namespace {

/// Below this much state on the link in an iteration, the CPU has nothing to gain.
constexpr std::int64_t kLeastStreamedBytes = std::int64_t{64} << 20;
/// More than any cache holds.
constexpr std::int64_t kMostSampleElements = std::int64_t{48} << 20;
/// The times of steps whose work differs by this part say nothing of the share.
constexpr double kMostWorkChange = 0.1;

/// Memory that is touched on all threads. In each format, this byte makes a number near 1.
std::unique_ptr<char[]> filled(std::int64_t bytes) {
  constexpr std::int64_t kTaskBytes = 1 << 22;
  auto memory = std::make_unique_for_overwrite<char[]>(bytes);
  for_each_task(divide_up(bytes, kTaskBytes), [&](std::int64_t task) {
    const std::int64_t begin = task * kTaskBytes;
    std::fill_n(memory.get() + begin, std::min(kTaskBytes, bytes - begin), 0x3F);
  });
  return memory;
}

}  // namespace

double measure_cpu_update_rate(const UpdateRule& rule, std::int64_t count) {
  const auto weight = filled(2 * count);
  const auto gradient = filled(2 * count);
  const Verdict verdict;
  const std::int64_t step = 1;
  UpdateJob job{.weight = weight.get(),
                .gradient = gradient.get(),
                .count = count,
                .weight_format = Format::Bf16,
                .gradient_format = Format::Bf16,
                .verdict = &verdict,
                .step = &step};
  std::vector<std::unique_ptr<char[]>> state;
  for (const StatePart& part : rule.parts(c10::kBFloat16)) {
    state.push_back(filled(part.bytes(count)));
    job.state[state.size() - 1] = state.back().get();
  }
  std::array<double, 3> seconds{};
  for (double& lap : seconds) {
    const auto start = std::chrono::steady_clock::now();
    rule.update(job, c10::kCPU);
    lap = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(seconds.begin(), seconds.end());
  return static_cast<double>(count) / seconds[1];
}

void CpuShareTuner::compare_work(const Engine& engine) {
  const auto& history = engine.statistics().history();
  const double before =
      std::exchange(work_, !history.empty() && history.back().steady ? engine.last_work() : 0);
  if (before > 0 && work_ > 0 && std::abs(work_ - before) > kMostWorkChange * before) {
    work_varies_ = true;
  }
}

void CpuShareTuner::after_step(Engine& engine, const CpuWorkload& workload) {
  if (search_.finished()) return;
  compare_work(engine);
  if (work_varies_ && search_.started()) {
    search_.trust_rates();
    timing_.reset();
    log(LogLevel::Info, "steps differ in size, so the CPU's share stays at ", search_.share());
    return;
  }
  const std::int64_t iteration = engine.statistics().current().iteration;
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
    read_timing(engine, workload);
    timing_.reset();
  } else {
    const auto& history = engine.statistics().history();
    // The plan changes once more when the trace's final times arrive, and the iteration that
    // changes over moves far more than the others. So timing starts only after those times are in.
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

void CpuShareTuner::read_timing(Engine& engine, const CpuWorkload& workload) {
  const auto& history = engine.statistics().history();
  const auto timed = std::find_if(
      history.rbegin(), history.rend(),
      [&](const IterationStats& stats) { return stats.iteration == timing_->iteration; });
  const double link_rate = timing_->device->streams().bytes_per_second(Stream::ToDevice);
  if (timed == history.rend() || !timed->steady || link_rate == 0) return;
  if (cpu_rate_ == 0) {
    cpu_rate_ = measure_cpu_update_rate(
        *workload.rule, std::max<std::int64_t>(1, std::min({kMostSampleElements, workload.elements,
                                                            available_host_bytes() / 64})));
  }
  const CpuShareSample sample{.step_seconds = timing_->step.lap_seconds().at(0),
                              .update_seconds = timing_->updates.lap_seconds().at(0),
                              .stall_seconds = timed->stall_seconds(),
                              .link_seconds = static_cast<double>(workload.link_bytes) / link_rate,
                              .cpu_seconds = static_cast<double>(workload.elements) / cpu_rate_};
  const double tried = search_.share();
  search_.record(sample);
  log(LogLevel::Info, "with ", tried, " of the updates on the CPU, a step took ",
      sample.step_seconds, " s, its updates ", sample.update_seconds, " s and its stalls ",
      sample.stall_seconds, " s. The share is now ", search_.share());
  // The next step is the first at the new share, and its updates come in the iteration after it.
  first_iteration_ = engine.statistics().current().iteration + 2;
}

}  // namespace twinmem::detail
