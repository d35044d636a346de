#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <twinmem/stateful_tensor/detail/streams.h>
#include <twinmem/tracer/detail/compute_list.h>

namespace twinmem::detail {

/// Gives the trace its period times and link rates. It times iterations until one has kept to the
/// trace, and reads the times once the device has got that far.
class PeriodTimer {
 public:
  PeriodTimer(Streams& streams, ComputeList& list) : streams_(streams), list_(list) {}

  /// These bracket an adjustment that opens a period, so that stalls are left out.
  void stop();
  void start();
  /// Call it after the list's `end_iteration`, with that call's result.
  void end_iteration(Outcome outcome);
  /// Times no more of this iteration.
  void give_up() { running_.reset(); }
  /// Puts finished times into the trace. With `wait`, it waits for them.
  void collect(bool wait);
  /// Whether the trace has its last times. They come late if the host is ahead of the device.
  [[nodiscard]] bool settled() const { return list_.timed() && !finished_; }

 private:
  Streams& streams_;
  ComputeList& list_;
  std::unique_ptr<Stopwatch> running_;
  std::unique_ptr<Stopwatch> finished_;
  /// See `ComputeList::traced_periods`.
  std::vector<std::int32_t> finished_periods_;
  std::int64_t finished_generation_ = -1;
};

}  // namespace twinmem::detail
