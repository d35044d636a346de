#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <twinmem/runtime/detail/optim/rules/rule.h>

// The rules for the CPU's share of the updates. The optimizer and `plan` both follow them.
namespace twinmem::detail {

/// What updating a weight on the CPU keeps off the link, each way. Its state stays on the host, but
/// its gradient goes there and the weight comes back.
TWINMEM_API std::int64_t link_bytes_saved(const UpdateRule& rule, c10::ScalarType weight_type,
                                          std::int64_t elements);

/// The indices of the weights that the CPU updates, in rising order. `elements` has each weight's
/// size, in order of need. The CPU takes the last ones, which gives it the whole forward to work
/// in. Under a `tuned` share, small weights stay with the device.
TWINMEM_API std::vector<std::size_t> choose_for_cpu(std::span<const std::int64_t> elements,
                                                    double cpu_share, bool tuned);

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
class TWINMEM_API CpuShareSearch {
 public:
  /// The fraction of its own rate that the CPU keeps while the link is busy too.
  static constexpr double kBusyCpuRate = 0.7;

  [[nodiscard]] double share() const { return share_; }
  [[nodiscard]] bool finished() const { return finished_; }
  /// Takes a sample at `share()`, and moves on.
  void record(const CpuShareSample& sample);
  /// Ends the search, for a loop whose steps cannot be compared. The share that the rates gave
  /// stays, unless another has already proved faster.
  void trust_rates();
  /// Whether the first sample has been taken.
  [[nodiscard]] bool started() const { return trials_ > 0; }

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
