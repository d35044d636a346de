#include <algorithm>
#include <numeric>

#include <twinmem/placement/detail/keeping.h>

namespace twinmem::detail {
namespace {

/// Keeping a result copies it and takes a few launches, which a shorter op does not repay.
constexpr double kLeastSeconds = 50e-6;
constexpr double kLeastFlopsPerByte = 1000;
/// The rest of each memory is left for a larger batch, and for what is allocated outside PyTorch.
constexpr double kDeviceShare = 0.75;
constexpr double kHostShare = 0.85;
/// The share of the forward's time for which the link can be kept busy without stalls.
constexpr double kLinkShare = 0.8;
/// A result leaves during the forward. It returns during backward, which lasts this many forwards
/// even when nothing is recomputed.
constexpr double kForwardsInBackward = 2;
/// Even a hidden copy slows the others, so it costs this share of its time.
constexpr double kHiddenCopyCost = 0.125;
/// Each new choice costs the plan a step or two, which a smaller part of the recomputation does not
/// repay. Such a choice fills the last scraps of room, and so would keep changing.
constexpr double kLeastSavedShare = 0.03;
/// A notable change of the room or of the results is one of this part.
constexpr std::int64_t kChangeDivisor = 16;
/// The first choice often comes before any copy has been timed. Timed rates vary by less than this.
constexpr double kNotablyFaster = 1.25;

}  // namespace

std::vector<bool> choose_kept(std::span<const Keepable> results, const KeepingRoom& room) {
  const auto worth = [&](std::size_t i) {
    return results[i].seconds / static_cast<double>(std::max<std::int64_t>(results[i].bytes, 1));
  };
  std::vector<std::size_t> order(results.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(), worth);

  const auto spare = static_cast<double>(room.spare_device_bytes);
  const double leaving = std::max(-spare, 0.0);
  double forward_seconds = 0;
  for (const Keepable& result : results) forward_seconds += result.seconds;
  double device = kDeviceShare * spare;
  double host = kHostShare * static_cast<double>(room.host_bytes) - leaving;
  const double hidden_in_forward = kLinkShare * forward_seconds * room.link_bytes_per_second;
  double moved = leaving;

  std::vector<bool> kept(results.size());
  double saved_seconds = 0;
  for (const std::size_t i : order) {
    const Keepable& result = results[i];
    const auto bytes = static_cast<double>(result.bytes);
    const auto held = static_cast<double>(result.held_bytes);
    if (result.seconds < kLeastSeconds || result.flops < kLeastFlopsPerByte * bytes) continue;
    if (held <= device) {
      device -= held;
      kept[i] = true;
      saved_seconds += result.seconds;
      continue;
    }
    const double copy_seconds = bytes / room.link_bytes_per_second;
    const auto cost_under = [&](double forwards) {
      return (moved + bytes <= forwards * hidden_in_forward ? kHiddenCopyCost : 1) * copy_seconds;
    };
    if (held > host || result.seconds <= cost_under(1) + cost_under(kForwardsInBackward)) continue;
    host -= held;
    moved += bytes;
    saved_seconds += result.seconds;
    kept[i] = true;
  }
  return saved_seconds < kLeastSavedShare * forward_seconds ? std::vector<bool>(kept.size()) : kept;
}

bool outdated(const KeepingGrounds& then, const KeepingGrounds& now, std::int64_t capacity_bytes) {
  const std::int64_t spare_bytes = then.room.spare_device_bytes;
  const std::int64_t notable_bytes = std::max(spare_bytes, capacity_bytes / 4) / kChangeDivisor;
  return spare_bytes - now.room.spare_device_bytes > notable_bytes ||
         now.result_bytes - then.result_bytes > then.result_bytes / kChangeDivisor ||
         now.room.link_bytes_per_second > kNotablyFaster * then.room.link_bytes_per_second;
}

}  // namespace twinmem::detail
