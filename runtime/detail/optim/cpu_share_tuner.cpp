#include <algorithm>
#include <chrono>
#include <vector>

#include <twinmem/runtime/detail/measuring/link_probe.h>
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
constexpr std::int64_t kMostProbeBytes = std::int64_t{16} << 20;
/// The first iteration at a share has no plan for it, and the second starts from the wrong layout.
constexpr std::int64_t kStepsBeforeTiming = 2;
/// An iteration that left its plan is no sample, unless so many in a row have.
constexpr std::int64_t kSamplesOfUnsteadyLoop = 4;
/// They pile up if steps end no iteration.
constexpr std::size_t kMostOpenTimings = 8;

/// The model data that cannot be on the device between passes, once all state has been made.
std::int64_t overflow_bytes(const Engine& engine, const CpuWorkload& workload) {
  const Usage usage = engine.usage();
  return usage.device_bytes + usage.host_bytes + workload.missing_state_bytes -
         engine.room_between_passes();
}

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

double CpuShareTuner::cpu_seconds(const CpuWorkload& workload) {
  if (cpu_elements_per_second_ == 0) {
    const std::int64_t count =
        std::min({kMostSampleElements, workload.elements, available_host_bytes() / 64});
    cpu_elements_per_second_ =
        CpuShareBalance::kBusyRate *
        measure_cpu_update_rate(*workload.rule, std::max<std::int64_t>(count, 1));
  }
  return static_cast<double>(workload.elements) / cpu_elements_per_second_;
}

double CpuShareTuner::link_bytes_saved(const CpuWorkload& workload,
                                       std::int64_t fetched_bytes) const {
  return balance_.link_bytes_saved(static_cast<double>(workload.link_bytes),
                                   static_cast<double>(workload.weight_bytes),
                                   static_cast<double>(fetched_bytes));
}

/// The CPU's weights and gradients are on the host too. They may take half of what is free there.
double CpuShareTuner::most_share(const Engine& engine, const CpuWorkload& workload) const {
  const std::int64_t away_bytes = overflow_bytes(engine, workload) +
                                  engine.recent_non_model_bytes() +
                                  engine.statistics().current().peak_activation_bytes;
  return static_cast<double>(engine.host_capacity_bytes() - away_bytes) / 2 /
         static_cast<double>(2 * workload.weight_bytes);
}

void CpuShareTuner::guess(Engine& engine, const CpuWorkload& workload) {
  const std::int64_t streamed_bytes = overflow_bytes(engine, workload);
  if (streamed_bytes < kLeastStreamedBytes) return;
  double link_rate = engine.device().state()->streams().bytes_per_second(Stream::ToDevice);
  try {
    if (link_rate == 0) {
      link_rate = measure_link(engine.device(), std::min(kMostProbeBytes, streamed_bytes / 64))
                      .h2d_bytes_per_second;
    }
  } catch (const Error& error) {
    log(LogLevel::Info, "could not measure the link: ", error.what());
    return;
  }
  link_rate *= CpuShareBalance::kBusyRate;
  balance_.guess({.busy_link_seconds = static_cast<double>(streamed_bytes) / link_rate,
                  .link_seconds = link_bytes_saved(workload, streamed_bytes) / link_rate,
                  .cpu_seconds = cpu_seconds(workload)},
                 most_share(engine, workload));
  log(LogLevel::Info, format_bytes(streamed_bytes), " will not fit, so the CPU's share starts at ",
      balance_.share());
}

void CpuShareTuner::read_timing(Engine& engine, Timing& timing, const CpuWorkload& workload) {
  const double link_rate = timing.device->streams().bytes_per_second(Stream::ToDevice);
  const double update_seconds = timing.updates.lap_seconds().at(0);
  const auto& history = engine.statistics().history();
  const auto timed = std::ranges::find(history, timing.iteration, &IterationStats::iteration);
  if (timed == history.end() || link_rate == 0) return;
  unsteady_samples_ = timed->steady ? 0 : unsteady_samples_ + 1;
  if (!timed->steady && unsteady_samples_ <= kSamplesOfUnsteadyLoop) return;
  if (const std::int64_t nanoseconds = timing.effort->nanoseconds; nanoseconds > 0) {
    cpu_elements_per_second_ =
        1e9 * static_cast<double>(timing.effort->elements) / static_cast<double>(nanoseconds);
  }
  const CpuShareSample sample{
      .step_seconds = timing.step.lap_seconds().at(0),
      .update_seconds = update_seconds,
      .stall_seconds = std::min(timed->stall_seconds(), update_seconds),
      .busy_link_seconds = static_cast<double>(timing.fetched_bytes) / link_rate,
      .link_seconds = link_bytes_saved(workload, timing.fetched_bytes) / link_rate,
      .cpu_seconds = cpu_seconds(workload)};
  const double before = balance_.share();
  balance_.record(sample, most_share(engine, workload));
  log(LogLevel::Info, "with a share of ", before, ", the updates took ", update_seconds, " s of ",
      sample.step_seconds, " s. The link was busy for ", sample.busy_link_seconds,
      " s and the CPU for ", before * sample.cpu_seconds, " s, and compute waited for ",
      sample.stall_seconds, " s. The share is now ", balance_.share());
}

std::shared_ptr<CpuEffort> CpuShareTuner::begin_updates(Engine& engine,
                                                        const CpuWorkload& workload) {
  if (!std::exchange(guessed_, true)) guess(engine, workload);
  const IterationStats& running = engine.statistics().current();
  if (!timings_.empty() && timings_.back().iteration < 0) {
    end_updates(&engine);
    timings_.back().step.stop();
    timings_.back().iteration = running.iteration;
  }
  // An iteration's stalls are known once it has ended, and the device has got past it.
  const double before = balance_.share();
  while (!timings_.empty() && timings_.front().iteration < running.iteration &&
         timings_.front().step.collect(false) && timings_.front().updates.collect(false)) {
    read_timing(engine, timings_.front(), workload);
    timings_.pop_front();
    if (balance_.share() == before) continue;
    timings_.clear();
    steps_at_share_ = 0;
    share_is_new_ = true;
  }
  const std::int64_t streamed_bytes =
      running.h2d_bytes_by_kind[static_cast<std::size_t>(TensorKind::OptimizerState)];
  if (++steps_at_share_ <= kStepsBeforeTiming || timings_.size() >= kMostOpenTimings ||
      (balance_.share() == 0 && streamed_bytes < kLeastStreamedBytes)) {
    return nullptr;
  }
  Timing& timing = timings_.emplace_back(engine.device().state());
  timing.step.start();
  timing.updates.start();
  timing.fetched_before_bytes = engine.statistics().h2d_bytes();
  return timing.effort;
}

void CpuShareTuner::end_updates(Engine* engine) {
  if (engine == nullptr) return;
  if (std::exchange(share_is_new_, false)) engine->forget_traces();
  if (timings_.empty() || timings_.back().fetched_bytes >= 0) return;
  Timing& timing = timings_.back();
  timing.updates.stop();
  timing.fetched_bytes = engine->statistics().h2d_bytes() - timing.fetched_before_bytes;
}

}  // namespace twinmem::detail
