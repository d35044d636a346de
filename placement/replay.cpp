#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include <twinmem/placement/detail/replay/virtual_engine.h>
#include <twinmem/placement/detail/schedule/lower_bound.h>
#include <twinmem/placement/detail/schedule/trace_parts.h>
#include <twinmem/placement/replay.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/rounding.h>
#include <twinmem/tracer/trace_file.h>

namespace twinmem {
namespace {

using detail::fail;
using detail::VirtualEngine;

/// Stands for no limit on the capacity, and leaves policies room to compute with it.
constexpr std::int64_t kVastBytes = std::int64_t{1} << 60;
/// Replay waits for iterations to repeat for about this many uses, within the two counts below.
constexpr std::int64_t kPatienceUses = 2'000'000;
constexpr std::int64_t kLeastIterations = 3;
constexpr std::int64_t kMostIterations = 200;

std::int64_t bytes_of(const Size& limit, const Trace& trace) {
  if (limit.is_fraction() && trace.limits.device_bytes == kNever) {
    fail<InvalidArgumentError>(
        "a fraction is of the device's memory, which this trace does not give. ",
        "Write the limit like 24GiB");
  }
  return limit.bytes_of(std::min(trace.limits.device_bytes, kVastBytes));
}

/// Throws unless what each period pins fits.
void check_fit(const Trace& trace, const detail::Gaps& gaps, const PlacementLimits& limits) {
  std::int64_t most_needed = 0;
  for (std::int32_t i = 0; i < gaps.period_count; ++i) {
    most_needed = std::max(most_needed, gaps.pinned_bytes[i] + gaps.non_model_bytes[i]);
  }
  const std::int64_t most_pinned =
      detail::has_activations(trace)
          ? std::ranges::max(detail::Gaps(detail::model_data_of(trace)).pinned_bytes)
          : std::ranges::max(gaps.pinned_bytes);
  const auto require = [](const char* limit, std::int64_t bytes, std::int64_t needed) {
    if (needed <= bytes) return;
    fail<OutOfMemoryError>(limit, " is ", format_bytes(bytes),
                           ", but one period of the trace needs ", format_bytes(needed),
                           ". Raise it to at least ", needed, " bytes");
  };
  require("model_data_limit", limits.model_data_bytes, most_pinned);
  require("memory_limit", limits.capacity_bytes, most_needed);
}

/// The least volume if `limits` hold for all of the tensors in `gaps`.
std::int64_t least_volume(const detail::Gaps& gaps, const PlacementLimits& limits) {
  std::vector<std::int64_t> free(gaps.period_count);
  for (std::size_t i = 0; i < free.size(); ++i) {
    const detail::Conditions conditions{limits, gaps.non_model_bytes[i]};
    free[i] = conditions.hard_limit_bytes() - gaps.pinned_bytes[i];
  }
  return detail::least_move_volume(gaps, free);
}

/// The traced run kept its own limits. Where a period's pins and its peak together exceed them, the
/// run gave pins up before the peak came, which a trace does not show. Returns null if there is no
/// such period.
std::shared_ptr<const Trace> within_own_limits(const Trace& trace, const detail::Gaps& gaps,
                                               const ReplayOptions& options) {
  if (options.memory_limit || options.model_data_limit) return nullptr;
  const std::int64_t capacity = replay_limits(trace, options).capacity_bytes;
  std::shared_ptr<Trace> lowered;
  for (std::size_t i = 0; i < trace.uses.size(); ++i) {
    const std::int64_t most = capacity - gaps.pinned_bytes[gaps.period_of[i]];
    if (trace.non_model_bytes[i] <= most || most < 0 || trace.non_model_bytes[i] > capacity)
      continue;
    if (!lowered) lowered = std::make_shared<Trace>(trace);
    lowered->non_model_bytes[i] = most;
  }
  return lowered;
}

/// Means of bytes are rounded up, so that they cannot fall below the lower bound.
ReplayResult mean_of(std::span<ReplayResult> iterations) {
  const std::int64_t count = std::ssize(iterations);
  const auto mean = [&](auto figure) {
    std::int64_t whole = 0;
    std::int64_t rest = 0;
    for (const ReplayResult& one : iterations) {
      whole += figure(one) / count;
      rest += figure(one) % count;
    }
    return whole + detail::divide_up(rest, count);
  };
  ReplayResult result{.timeline = std::move(iterations.back().timeline)};
  for (std::size_t kind = 0; kind < kTensorKindCount; ++kind) {
    result.h2d_bytes += result.h2d_bytes_by_kind.at(kind) =
        mean([&](const auto& one) { return one.h2d_bytes_by_kind.at(kind); });
    result.d2h_bytes += result.d2h_bytes_by_kind.at(kind) =
        mean([&](const auto& one) { return one.d2h_bytes_by_kind.at(kind); });
  }
  result.move_volume = result.h2d_bytes + result.d2h_bytes;
  result.evictions = mean([](const auto& one) { return one.evictions; });
  for (const ReplayResult& one : iterations) {
    result.peak_model_bytes = std::max(result.peak_model_bytes, one.peak_model_bytes);
    result.peak_device_bytes = std::max(result.peak_device_bytes, one.peak_device_bytes);
    result.stall_seconds += one.stall_seconds / static_cast<double>(count);
    result.step_seconds += one.step_seconds / static_cast<double>(count);
  }
  return result;
}

/// One iteration, or the mean of the recent ones.
ReplayResult run_round(VirtualEngine& engine, const Trace& trace) {
  if (trace.recent.empty()) return engine.run_iteration({});
  std::vector<ReplayResult> iterations;
  iterations.reserve(trace.recent.size());
  for (const auto& taken : trace.recent) iterations.push_back(engine.run_iteration(taken));
  return mean_of(iterations);
}

ReplayResult run_until_steady(const std::shared_ptr<const Trace>& trace, const PolicyChoice& policy,
                              const ReplayOptions& options) {
  const std::int64_t round_uses =
      std::ssize(trace->uses) * std::max<std::int64_t>(std::ssize(trace->recent), 1);
  const std::int64_t most =
      std::clamp(kPatienceUses / round_uses, kLeastIterations, kMostIterations);
  VirtualEngine engine(trace, policy, options);
  std::vector<ReplayResult> iterations;
  std::vector<VirtualEngine::State> states;
  for (;;) {
    if (!iterations.empty()) iterations.back().timeline = {};
    iterations.push_back(run_round(engine, *trace));
    const VirtualEngine::State now = engine.state();
    // Copies that trail into the next iteration can take a while to settle. The bytes do not.
    const bool last = std::ssize(iterations) == most;
    const double tolerance = iterations.back().step_seconds * 1e-6;
    const auto same =
        std::find_if(states.rbegin(), states.rend(), [&](const VirtualEngine::State& then) {
          const double drift = std::abs(then.h2d_backlog_seconds - now.h2d_backlog_seconds) +
                               std::abs(then.d2h_backlog_seconds - now.d2h_backlog_seconds);
          return then.layout == now.layout && (last || drift <= tolerance);
        });
    const bool steady = same != states.rend();
    if (steady || last) {
      ReplayResult result =
          mean_of(std::span(iterations).last(steady ? same - states.rbegin() + 1 : most / 2));
      result.steady = steady;
      return result;
    }
    states.push_back(now);
  }
}

}  // namespace

PlacementLimits replay_limits(const Trace& trace, const ReplayOptions& options) {
  const TracedLimits& traced = trace.limits;
  const std::int64_t traced_capacity =
      std::min({traced.memory_limit_bytes, traced.device_bytes, kVastBytes});
  if (!options.memory_limit && !options.model_data_limit) {
    return {traced_capacity, traced.model_data_limit_bytes, traced.slack_bytes};
  }
  PlacementLimits limits{.capacity_bytes = kVastBytes};
  if (options.model_data_limit)
    limits.model_data_bytes = bytes_of(*options.model_data_limit, trace);
  if (options.memory_limit) {
    limits.capacity_bytes = bytes_of(*options.memory_limit, trace);
    const double share =
        static_cast<double>(traced.slack_bytes) / static_cast<double>(traced_capacity);
    limits.slack_bytes =
        std::llround(std::min(share, 1.0) * static_cast<double>(limits.capacity_bytes));
  }
  return limits;
}

std::int64_t lower_bound_bytes(const Trace& trace, const ReplayOptions& options) {
  check_trace(trace);
  const detail::Gaps gaps(trace);
  if (const auto lowered = within_own_limits(trace, gaps, options))
    return lower_bound_bytes(*lowered, options);
  const PlacementLimits limits = replay_limits(trace, options);
  check_fit(trace, gaps, limits);
  if (!trace.recent.empty()) {
    const Trace all = detail::unrolled(trace);
    return all.uses.empty() ? 0 : lower_bound_bytes(all, options) / std::ssize(trace.recent);
  }
  if (!detail::has_activations(trace)) return least_volume(gaps, limits);
  // Each limit gives a bound. A policy that keeps no results has none to move.
  Trace saved = trace;
  for (TracedTensor& tensor : saved.tensors) {
    if (tensor.saves_seconds > 0) tensor.bytes = 0;
  }
  return std::max(least_volume(detail::Gaps(saved), {.capacity_bytes = limits.capacity_bytes}),
                  least_volume(detail::Gaps(detail::model_data_of(trace)), limits));
}

ReplayResult replay(const std::shared_ptr<const Trace>& trace, const PolicyChoice& policy,
                    const ReplayOptions& options) {
  if (!trace) fail<InvalidArgumentError>("there is no trace to replay: no iteration has ended");
  check_trace(*trace);
  if (const double rate = options.bytes_per_second.value_or(1); !(rate >= 1 && rate <= 1e18)) {
    fail<InvalidArgumentError>("bytes_per_second must be between 1 and 1e18, not ", rate);
  }
  if (!policy.get()->places_activations() && detail::has_activations(*trace)) {
    return replay(std::make_shared<Trace>(detail::with_resident_activations(*trace)), policy,
                  options);
  }
  {
    const detail::Gaps gaps(*trace);
    if (const auto lowered = within_own_limits(*trace, gaps, options))
      return replay(lowered, policy, options);
    check_fit(*trace, gaps, replay_limits(*trace, options));
  }

  ReplayResult result = run_until_steady(trace, policy, options);
  if (options.timeline && !trace->recent.empty()) {
    auto whole = std::make_shared<Trace>(*trace);
    whole->recent.clear();
    result.timeline = run_until_steady(whole, policy, options).timeline;
  }
  return result;
}

}  // namespace twinmem
