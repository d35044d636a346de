#include <algorithm>

#include <twinmem/runtime/detail/optim/cpu_share_search.h>

namespace twinmem::detail {
namespace {

constexpr int kMostTrials = 3;
constexpr double kStride = 1.25;
/// The part of its own rate that the CPU keeps while the link is busy too.
constexpr double kSharedMemoryRate = 0.7;
/// A smaller stall or gain, as a part of the step, is not worth the cores.
constexpr double kLeastStall = 0.03;
constexpr double kLeastGain = 0.01;

/// Whether going from one share to another could save a stall that matters.
bool promising(double from, double to, const CpuShareSample& rates, double step_seconds) {
  const double most_gain = to > from ? (to - from) * rates.link_seconds
                                     : (from - to) * rates.cpu_seconds / kSharedMemoryRate;
  return most_gain >= kLeastStall * step_seconds;
}

}  // namespace

void CpuShareSearch::record(const CpuShareSample& sample) {
  const double tried = share_;
  const bool better = trials_ == 0 || sample.step_seconds < (1 - kLeastGain) * best_seconds_;
  const double loser = better ? best_share_ : tried;
  if (better) {
    best_share_ = tried;
    best_seconds_ = sample.step_seconds;
  }
  if (loser < best_share_) too_low_ = loser;
  if (loser > best_share_) too_high_ = loser;

  // The best share rests on the first guess, so the far end of [0, share] is of no interest.
  const double lower = std::max(too_low_, best_share_ / 2);
  if (trials_ == 0) {
    share_ = std::min(
        sample.stall_seconds / sample.link_seconds,
        sample.update_seconds / (sample.cpu_seconds / kSharedMemoryRate + sample.link_seconds));
  } else {
    const double down = (best_share_ + lower) / 2;
    const double up = too_high_ ? (best_share_ + *too_high_) / 2 : best_share_ * kStride;
    const bool up_first = !too_high_ || up - best_share_ > best_share_ - down;
    share_ = tried;
    for (const double next : {up_first ? down : up, up_first ? up : down}) {
      if (promising(best_share_, next, sample, best_seconds_)) share_ = next;
    }
  }
  share_ = std::min(share_, 1.0);
  const bool hidden = better && sample.stall_seconds < kLeastStall * sample.step_seconds;
  finished_ = hidden || trials_++ == kMostTrials || share_ == tried;
  if (finished_) share_ = best_share_;
}

}  // namespace twinmem::detail
