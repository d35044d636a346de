#pragma once

#include <optional>

namespace twinmem::detail {

/// One steady iteration, and the rates that were measured beside it.
struct CpuShareSample {
  double step_seconds = 0;
  /// From the step until the compute stream had passed the last update.
  double update_seconds = 0;
  double stall_seconds = 0;
  /// How long the link and the CPU would each take for all elements.
  double link_seconds = 0;
  double cpu_seconds = 0;
};

/// Finds the share of the elements that the CPU should update. The rates give a first guess, at
/// which the CPU ends together with the link. The two compete for the host's memory, so a few
/// steps to either side are then tried if they could gain enough, and the fastest stays.
class CpuShareSearch {
 public:
  [[nodiscard]] double share() const { return share_; }
  [[nodiscard]] bool finished() const { return finished_; }
  /// Takes a sample at `share()`, and moves on.
  void record(const CpuShareSample& sample);

 private:
  double share_ = 0;
  double best_share_ = 0;
  double best_seconds_ = 0;
  /// The nearest shares that were slower.
  double too_low_ = 0;
  std::optional<double> too_high_;
  int trials_ = 0;
  bool finished_ = false;
};

}  // namespace twinmem::detail
