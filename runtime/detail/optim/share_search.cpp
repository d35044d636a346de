#include <algorithm>

#include <twinmem/runtime/detail/optim/share_search.h>

namespace twinmem::detail {
namespace {

constexpr int kMostTrials = 4;
constexpr double kStride = 1.35;
/// A smaller stall or gain, as a part of the step, is not worth the cores.
constexpr double kLeastStall = 0.03;
constexpr double kLeastGain = 0.01;

}  // namespace

void ShareSearch::record(const ShareSample& sample) {
  const bool better = trials_ == 0 || sample.step_seconds < (1 - kLeastGain) * best_seconds_;
  if (better) {
    best_share_ = share_;
    best_seconds_ = sample.step_seconds;
  }
  const double tried = share_;
  if (better && sample.stall_seconds < kLeastStall * sample.step_seconds) {
    finished_ = true;
  } else if (trials_ == 0) {
    share_ = std::min(sample.stall_seconds / sample.link_seconds,
                      sample.update_seconds / (sample.cpu_seconds + sample.link_seconds));
  } else if (better) {
    share_ = rising_ ? tried * kStride : tried / kStride;
  } else if (rising_ && trials_ <= 2) {
    rising_ = false;
    share_ = best_share_ > 0 ? best_share_ / kStride : tried / 2;
  } else {
    finished_ = true;
  }
  share_ = std::min(share_, 1.0);
  finished_ = finished_ || trials_++ == kMostTrials || share_ == tried;
  if (finished_) share_ = best_share_;
}

}  // namespace twinmem::detail
