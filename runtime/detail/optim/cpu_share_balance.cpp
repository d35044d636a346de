#include <algorithm>
#include <cmath>
#include <numeric>

#include <twinmem/runtime/detail/optim/cpu_share_balance.h>

namespace twinmem::detail {
namespace {

/// Smaller tensors move in packs, and are not worth a job on the CPU.
constexpr std::int64_t kLeastCpuElements = 1 << 18;
/// A smaller stall or gain, as a part of the step, is not worth the cores or a new plan.
constexpr double kLeastGain = 0.03;
/// The link is hidden if it is busy for this part of the compute beside it.
constexpr double kHiddenLinkShare = 0.8;
/// The link's time varies more than the CPU's, with the batch and the layout. So at the balance it
/// is only this part of the CPU's.
constexpr double kLinkBesideCpu = 0.85;
/// Work that goes back to the link slows the CPU, which takes this part of the gain away.
constexpr double kLostToContention = 0.5;
/// Further changes are rare enough to count as following the loop.
constexpr int kChangesOfTuning = 3;
/// Each change takes twice the samples of the one before, up to this, so noise soon stops moving
/// it.
constexpr std::size_t kMostSamples = 32;

double quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  const double place = share * static_cast<double>(values.size() - 1);
  return std::lerp(values[static_cast<std::size_t>(place)],
                   values[static_cast<std::size_t>(std::ceil(place))], place - std::floor(place));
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

double CpuShareBalance::link_bytes_saved(double state_bytes, double weight_bytes,
                                         double fetched_bytes) const {
  return std::max({state_bytes, fetched_bytes / (1.01 - share_) - weight_bytes, 1.0});
}

double CpuShareBalance::balance(const CpuShareSample& sample) const {
  const double busy_cpu_seconds = share_ * sample.cpu_seconds;
  const double change = (sample.busy_link_seconds - kLinkBesideCpu * busy_cpu_seconds) /
                        (sample.link_seconds + kLinkBesideCpu * sample.cpu_seconds);
  // Less work for the CPU gains nothing while something else, such as launching, takes longer.
  const bool cpu_is_last = busy_cpu_seconds >= kLinkBesideCpu * sample.update_seconds;
  return share_ + (cpu_is_last ? change : std::max(change, 0.0));
}

double CpuShareBalance::need(const CpuShareSample& sample) const {
  if (sample.stall_seconds >= kLeastGain * sample.step_seconds) {
    return share_ + sample.stall_seconds / sample.link_seconds;
  }
  const double spare_seconds =
      kHiddenLinkShare * (sample.update_seconds - sample.stall_seconds) - sample.busy_link_seconds;
  return share_ - std::max(spare_seconds, 0.0) / sample.link_seconds;
}

void CpuShareBalance::guess(const CpuShareSample& sample, double most_share) {
  share_ = std::clamp(balance(sample), 0.0, std::clamp(most_share, 0.0, 1.0));
  if (share_ * sample.link_seconds < kLeastGain * sample.busy_link_seconds) share_ = 0;
}

void CpuShareBalance::record(const CpuShareSample& sample, double most_share) {
  samples_.push_back(sample);
  if (samples_.size() > wanted_samples_) samples_.pop_front();
  if (samples_.size() < wanted_samples_) return;
  const auto over_samples = [&](auto figure, double share) {
    std::vector<double> values(samples_.size());
    std::ranges::transform(samples_, values.begin(), figure);
    return quantile(std::move(values), share);
  };
  // The short steps have the greatest need, and meeting it costs the long ones no time.
  const double balanced = over_samples([&](const auto& each) { return balance(each); }, 0.5);
  const double needed = over_samples([&](const auto& each) { return need(each); }, 0.9);
  const double best =
      std::clamp(std::min(balanced, needed), 0.0, std::clamp(most_share, share_, 1.0));
  const double step_seconds = over_samples([](const auto& each) { return each.step_seconds; }, 0.5);
  const double gain_seconds = best > share_
                                  ? (best - share_) * sample.link_seconds
                                  : (share_ - best) * sample.cpu_seconds * (1 - kLostToContention);
  // A share that is not needed at all gives its RAM back, even if that gains no time.
  settled_ = gain_seconds < kLeastGain * step_seconds && (best > 0 || share_ == 0);
  if (settled_) {
    wanted_samples_ = std::min(wanted_samples_ + 1, kMostSamples);
    return;
  }
  share_ = best;
  settled_ = ++changes_ >= kChangesOfTuning;
  samples_.clear();
  wanted_samples_ = std::min(2 * wanted_samples_, kMostSamples);
}

}  // namespace twinmem::detail
