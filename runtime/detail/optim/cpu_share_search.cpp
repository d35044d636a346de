#include <algorithm>
#include <numeric>

#include <twinmem/runtime/detail/optim/cpu_share_search.h>

namespace twinmem::detail {
namespace {

constexpr int kMostTrials = 3;
constexpr double kStride = 1.25;
/// Smaller tensors move in packs, and are not worth a job on the CPU.
constexpr std::int64_t kLeastCpuElements = 1 << 18;
/// A smaller stall or gain, as a part of the step, is not worth the cores.
constexpr double kLeastStall = 0.03;
constexpr double kLeastGain = 0.01;

/// Whether going from one share to another could save a stall that matters.
bool promising(double from, double to, const CpuShareSample& rates, double step_seconds) {
  const double most_gain = to > from
                               ? (to - from) * rates.link_seconds
                               : (from - to) * rates.cpu_seconds / CpuShareSearch::kBusyCpuRate;
  return most_gain >= kLeastStall * step_seconds;
}

}  // namespace

std::int64_t link_bytes_saved(const UpdateRule& rule, c10::ScalarType weight_type,
                              std::int64_t elements) {
  return rule.state_bytes(weight_type, elements) -
         elements * static_cast<std::int64_t>(c10::elementSize(weight_type));
}

std::vector<std::size_t> choose_for_cpu(std::span<const std::int64_t> elements, double cpu_share,
                                        bool tuned) {
  double left = cpu_share * std::accumulate(elements.begin(), elements.end(), 0.0);
  std::vector<std::size_t> chosen;
  for (std::size_t i = elements.size(); i-- > 0;) {
    const auto count = static_cast<double>(elements[i]);
    if (count / 2 > left) break;
    if (!tuned || elements[i] >= kLeastCpuElements) chosen.push_back(i);
    left -= count;
  }
  std::reverse(chosen.begin(), chosen.end());
  return chosen;
}

void CpuShareSearch::trust_rates() {
  if (trials_ > 1) share_ = best_share_;
  finished_ = true;
}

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

  // The best share so far rests on the measured rates, so shares under half of it are not tried.
  const double lower = std::max(too_low_, best_share_ / 2);
  if (trials_ == 0) {
    share_ = std::min(sample.stall_seconds / sample.link_seconds,
                      sample.update_seconds / (sample.cpu_seconds / CpuShareSearch::kBusyCpuRate +
                                               sample.link_seconds));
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
