#include <algorithm>
#include <bit>

#include <twinmem/placement/detail/schedule/room_curve.h>

namespace twinmem::detail {
namespace {

constexpr std::int64_t kPlenty = std::int64_t{1} << 61;

}  // namespace

RoomCurve::RoomCurve(const std::vector<std::int64_t>& free_bytes)
    : count_(static_cast<std::int32_t>(free_bytes.size())),
      leaves_(std::bit_ceil(count_ + 2U)),
      nodes_(std::size_t{2} * leaves_, Node{.least = kPlenty}) {
  for (std::int32_t i = 0; i < count_; ++i) nodes_[leaves_ + 1 + i].least = free_bytes[i];
  for (std::uint32_t i = leaves_ - 1; i > 0; --i) {
    nodes_[i].least = std::min(nodes_[2 * i].least, nodes_[2 * i + 1].least);
  }
}

std::int64_t RoomCurve::least(std::int32_t from, std::int32_t to) const {
  if (from >= to) return kPlenty;
  std::uint32_t low = leaves_ + from;
  std::uint32_t high = leaves_ + to + 1;
  std::int64_t left = kPlenty;
  std::int64_t right = kPlenty;
  for (; (low ^ high) != 1; low /= 2, high /= 2) {
    left = std::min(left, nodes_[low ^ 1].least + kPlenty * (low % 2)) + nodes_[low / 2].added;
    right =
        std::min(right, nodes_[high ^ 1].least + kPlenty * (1 - high % 2)) + nodes_[high / 2].added;
  }
  std::int64_t bytes = std::min(left, right);
  for (low /= 2; low > 0; low /= 2) bytes += nodes_[low].added;
  return bytes;
}

void RoomCurve::add(std::int32_t from, std::int32_t to, std::int64_t bytes) {
  if (from >= to) return;
  const auto raise = [&](std::uint32_t node, std::int64_t amount) {
    nodes_[node].least += amount;
    nodes_[node].added += amount;
  };
  const auto refresh = [&](std::uint32_t node) {
    nodes_[node].least =
        std::min(nodes_[2 * node].least, nodes_[2 * node + 1].least) + nodes_[node].added;
  };
  std::uint32_t low = leaves_ + from;
  std::uint32_t high = leaves_ + to + 1;
  for (; (low ^ high) != 1; low /= 2, high /= 2) {
    raise(low ^ 1, bytes * (1 - low % 2));
    raise(high ^ 1, bytes * (high % 2));
    refresh(low / 2);
    refresh(high / 2);
  }
  for (low /= 2; low > 0; low /= 2) refresh(low);
}

bool RoomCurve::take(std::int32_t from, std::int32_t to, std::int64_t bytes) {
  if (from >= count_) {
    from -= count_;
    to -= count_;
  }
  const std::int32_t end = std::min(to, count_);
  if (least(from, end) < bytes || least(0, to - count_) < bytes) return false;
  add(from, end, -bytes);
  add(0, to - count_, -bytes);
  return true;
}

}  // namespace twinmem::detail
