#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include <twinmem/runtime/detail/optim/rules/rule.h>

// Note [The CPU's share]
// ~~~~~~~~~~~~~~~~~~~~~~
// A step's updates run under the next forward. The link brings the state of most weights, while the
// CPU updates the others. The forward ends when the slower of the two does, so the best share is
// the *balance*, at which both are busy for about as long. But the CPU's share costs cores and RAM,
// so it is no more than the *need*: what it takes for compute not to wait.
//
// Neither side's time depends on the batch, so steps of any size can be compared, and no share has
// to be tried out. The optimizer and `plan` both follow these rules.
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

/// The updates of one step, from the step until the compute stream had passed the last of them.
struct CpuShareSample {
  /// The whole iteration, that stretch of it, and the part of the stretch in which compute waited.
  double step_seconds = 0;
  double update_seconds = 0;
  double stall_seconds = 0;
  /// How long the link to the device was busy in the stretch.
  double busy_link_seconds = 0;
  /// What taking all of the updates would spare the link, and cost the CPU.
  double link_seconds = 0;
  double cpu_seconds = 0;
};

/// Works the CPU's share out, and keeps following it. See Note [The CPU's share].
class TWINMEM_API CpuShareBalance {
 public:
  /// The fraction of their own rates that the CPU and the link keep while both are busy, since they
  /// compete for the host's memory.
  static constexpr double kBusyRate = 0.65;

  [[nodiscard]] double share() const { return share_; }
  /// Whether the latest samples have confirmed the share, or it has had its first few changes.
  [[nodiscard]] bool settled() const { return settled_; }
  /// What all of the updates on the CPU would keep off the link. That is `state_bytes`, the sum of
  /// `detail::link_bytes_saved`, unless `fetched_bytes` show that weights and gradients stream too.
  [[nodiscard]] double link_bytes_saved(double state_bytes, double weight_bytes,
                                        double fetched_bytes) const;
  /// Starts from the rates alone, before any update has run. It takes the sample's last three
  /// figures, as they would be with no share.
  void guess(const CpuShareSample& sample, double most_share = 1);
  /// Takes a sample at `share()`, which may then change. It does not rise past `most_share`.
  void record(const CpuShareSample& sample, double most_share = 1);

 private:
  [[nodiscard]] double balance(const CpuShareSample& sample) const;
  [[nodiscard]] double need(const CpuShareSample& sample) const;

  double share_ = 0;
  /// The latest at this share, and how many of them it takes to change it.
  std::deque<CpuShareSample> samples_;
  std::size_t wanted_samples_ = 2;
  int changes_ = 0;
  bool settled_ = false;
};

}  // namespace twinmem::detail
