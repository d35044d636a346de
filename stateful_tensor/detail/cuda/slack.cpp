#include <algorithm>
#include <utility>

#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/cuda/slack.h>

namespace twinmem::detail {
namespace {

/// This fraction suits a model that does not move.
constexpr double kFirstFraction = 0.04;
/// More strain than this in a steady iteration costs more than the copies that a step of slack
/// adds.
constexpr std::int64_t kBearableStrain = 2;
constexpr double kFractionStep = 0.01;
constexpr std::int64_t kMostStepsAtOnce = 3;
/// Each new plan causes some strain while its tensors find their places. So the slack grows past
/// the usual fraction only under much strain.
constexpr double kUsualFraction = 0.1;
constexpr std::int64_t kMuchStrain = 10;
constexpr double kMostFraction = 0.2;
/// The slack shrinks by a step after so many calm iterations, and after twice as many whenever it
/// had to grow back.
constexpr std::int64_t kFirstPatience = 32;
/// The allocator maps pages of up to 20 MiB, however small the cap is.
constexpr std::int64_t kLeastBytes = std::int64_t{24} << 20;

std::int64_t slack_bytes(double fraction, std::int64_t usable_bytes) {
  const auto bytes = static_cast<std::int64_t>(fraction * static_cast<double>(usable_bytes));
  return std::max(bytes, std::min(kLeastBytes, usable_bytes / 10));
}

}  // namespace

std::int64_t first_slack_bytes(std::int64_t usable_bytes) {
  return slack_bytes(kFirstFraction, usable_bytes);
}

void Slack::update(std::int64_t cap_bytes, std::int64_t strain, bool steady,
                   absl::FunctionRef<std::int64_t()> reachable_bytes) {
  const bool new_cap = std::exchange(cap_bytes_, cap_bytes) != cap_bytes;
  if (new_cap) {
    fraction_ = kFirstFraction;
    patience_ = kFirstPatience;
    has_shrunk_ = false;
  }
  calm_ = strain > 0 ? 0 : calm_ + (steady ? 1 : 0);
  if (calm_ >= patience_ && fraction_ > kFirstFraction) {
    fraction_ = std::max(fraction_ - kFractionStep, kFirstFraction);
    calm_ = 0;
    has_shrunk_ = true;
    log(LogLevel::Info, "the slack is back at ", fraction_, " of the cap");
  }
  const double most = strain >= kMuchStrain ? kMostFraction : kUsualFraction;
  if (steady && !new_cap && strain > kBearableStrain && fraction_ < most) {
    const std::int64_t steps = std::min(strain - kBearableStrain, kMostStepsAtOnce);
    fraction_ = std::min(fraction_ + static_cast<double>(steps) * kFractionStep, most);
    if (std::exchange(has_shrunk_, false)) patience_ *= 2;
    log(LogLevel::Info, "the free memory was fragmented; the slack is now ", fraction_,
        " of the cap");
  }
  if (std::exchange(reach_is_stale_, false) || new_cap || strain > 0) {
    usable_bytes_ = std::min(cap_bytes, reachable_bytes());
  }
}

std::int64_t Slack::bytes() const {
  return slack_bytes(fraction_, usable_bytes_);
}

}  // namespace twinmem::detail
