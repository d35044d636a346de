#pragma once

#include <cstdint>
#include <memory>

#include <twinmem/stateful_tensor/detail/device_state.h>
#include <twinmem/tracer/memory_stats.h>

namespace twinmem::detail {

/// Splits a device's memory into one manager's model data and the rest, period by period. The
/// allocator's figures are in launch order, so nothing here waits for the device.
///
/// The manager brackets every change of its model data with `pause` and `resume`. In between, model
/// data is constant, so the peak of the rest is the overall peak less that.
class Collector {
 public:
  explicit Collector(std::shared_ptr<DeviceState> device);

  /// Returns the peak of non-model memory since the last `resume`.
  std::int64_t pause();
  /// The same, without pausing.
  [[nodiscard]] std::int64_t peak_so_far() const { return watch_.peak_bytes() - model_bytes_; }
  void resume(std::int64_t model_bytes);
  /// Ends the running period, if there is one, and with `next` starts another. Call it while
  /// paused.
  void end_period(std::int64_t host_model_bytes, bool next);
  /// Keeps no more samples. Periods are sampled from the start until this is called.
  void finish();
  /// The overall peak since the last call.
  std::int64_t take_peak_bytes();

  [[nodiscard]] const MemoryStats& stats() const { return stats_; }

 private:
  std::shared_ptr<DeviceState> device_;
  Gauge::Watch watch_;
  MemoryStats stats_;
  std::int64_t model_bytes_ = 0;
  /// The moment of the running period at which non-model memory was highest.
  std::int64_t period_model_bytes_ = 0;
  std::int64_t period_non_model_bytes_ = 0;
  std::int64_t peak_bytes_ = 0;
  bool in_period_ = false;
  bool sampling_ = true;
};

}  // namespace twinmem::detail
