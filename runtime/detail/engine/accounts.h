#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <memory>

#include <twinmem/runtime/statistics.h>
#include <twinmem/stateful_tensor/detail/device_state.h>

namespace twinmem::detail {

/// The statistics of the running iteration, of recent ones and of all. Calls need the Lock.
class Accounts {
 public:
  static constexpr std::size_t kHistoryLength = 1000;

  explicit Accounts(std::shared_ptr<DeviceState> device);

  void count_move(Place to, TensorKind kind, std::int64_t bytes);
  void count_eviction() { ++current_.evictions; }
  void count_kept(std::int64_t bytes) { current_.kept_bytes += bytes; }
  /// `spilled_bytes` are what the spill file holds now.
  void count_disk(bool write, std::int64_t bytes, std::int64_t spilled_bytes) {
    (write ? current_.disk_written_bytes : current_.disk_read_bytes) += bytes;
    count_disk_work(0, spilled_bytes);
  }
  void count_disk_work(double busy_seconds, std::int64_t spilled_bytes) {
    current_.disk_busy_seconds += busy_seconds;
    current_.peak_disk_bytes = std::max(current_.peak_disk_bytes, spilled_bytes);
  }
  void count_disk_wait(double seconds) { current_.disk_wait_seconds += seconds; }
  void note_cpu_share(double share) { current_.cpu_share = std::max(current_.cpu_share, share); }
  void note_levels(std::int64_t model_bytes, std::int64_t activation_bytes,
                   std::int64_t host_bytes);
  void end_iteration(bool steady, std::int64_t peak_device_bytes);

  /// Where the running iteration's stalls go. It changes with each iteration.
  [[nodiscard]] Stopwatch* stalls() const;
  [[nodiscard]] const IterationStats& current() const { return current_; }
  [[nodiscard]] const std::deque<IterationStats>& history() const { return history_; }
  [[nodiscard]] std::int64_t h2d_bytes() const { return finished_.h2d_bytes + current_.h2d_bytes; }
  /// The finished iterations and the running one.
  [[nodiscard]] IterationStats totals() const;

 private:
  class StallTime;

  std::shared_ptr<DeviceState> device_;
  IterationStats current_;
  IterationStats finished_;
  std::deque<IterationStats> history_;
  /// The running iteration's is last. Those before it are not yet known.
  std::deque<std::shared_ptr<StallTime>> open_stalls_;
  double known_stall_seconds_ = 0;
};

}  // namespace twinmem::detail
