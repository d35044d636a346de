#include <algorithm>
#include <bit>

#include <twinmem/placement/detail/room_curve.h>

namespace twinmem::detail {

RoomCurve::RoomCurve(const std::vector<std::int64_t>& free_bytes)
    : count_(std::ssize(free_bytes)),
      leaves_(static_cast<std::int64_t>(std::bit_ceil(free_bytes.size()))),
      nodes_(2 * leaves_, Node{.least = std::int64_t{1} << 61}) {
  for (std::int64_t i = 0; i < count_; ++i) nodes_[leaves_ + i].least = free_bytes[i];
  for (std::int64_t i = leaves_ - 1; i > 0; --i) {
    nodes_[i].least = std::min(nodes_[2 * i].least, nodes_[2 * i + 1].least);
  }
}

std::int64_t RoomCurve::lap_start(std::int64_t period) const {
  return period - (period % count_ + count_) % count_;
}

void RoomCurve::add(std::int64_t from, std::int64_t to, std::int64_t bytes) {
  const auto raise = [&](std::int64_t node) {
    nodes_[node].least += bytes;
    nodes_[node].added += bytes;
  };
  for (std::int64_t low = from + leaves_, high = to + leaves_; low < high; low /= 2, high /= 2) {
    if (low % 2 == 1) raise(low++);
    if (high % 2 == 1) raise(--high);
  }
  const auto refresh = [&](std::int64_t node) {
    nodes_[node].least =
        std::min(nodes_[2 * node].least, nodes_[2 * node + 1].least) + nodes_[node].added;
  };
  for (std::int64_t low = (from + leaves_) / 2, high = (to - 1 + leaves_) / 2; low > 0;
       low /= 2, high /= 2) {
    refresh(low);
    if (high != low) refresh(high);
  }
}

void RoomCurve::take(std::int64_t from, std::int64_t to, std::int64_t bytes) {
  while (from < to) {
    const std::int64_t lap = lap_start(from);
    const std::int64_t end = std::min(to, lap + count_);
    add(from - lap, end - lap, -bytes);
    from = end;
  }
}

std::int64_t RoomCurve::find_short(const Search& search, std::int64_t bytes, std::int64_t node,
                                   std::int64_t low, std::int64_t high) const {
  if (high <= search.from || low >= search.to || nodes_[node].least >= bytes) return -1;
  if (high - low == 1) return low;
  bytes -= nodes_[node].added;
  const std::int64_t middle = (low + high) / 2;
  for (const bool right : {search.backward, !search.backward}) {
    const std::int64_t found = right ? find_short(search, bytes, 2 * node + 1, middle, high)
                                     : find_short(search, bytes, 2 * node, low, middle);
    if (found >= 0) return found;
  }
  return -1;
}

std::int64_t RoomCurve::reach_forward(std::int64_t from, std::int64_t to,
                                      std::int64_t bytes) const {
  while (from < to) {
    const std::int64_t lap = lap_start(from);
    const std::int64_t end = std::min(to, lap + count_);
    const std::int64_t found = find_short({from - lap, end - lap, false}, bytes, 1, 0, leaves_);
    if (found >= 0) return lap + found;
    from = end;
  }
  return to;
}

std::int64_t RoomCurve::reach_back(std::int64_t from, std::int64_t to, std::int64_t bytes) const {
  while (from < to) {
    const std::int64_t lap = lap_start(to - 1);
    const std::int64_t start = std::max(from, lap);
    const std::int64_t found = find_short({start - lap, to - lap, true}, bytes, 1, 0, leaves_);
    if (found >= 0) return lap + found + 1;
    to = start;
  }
  return from;
}

}  // namespace twinmem::detail
