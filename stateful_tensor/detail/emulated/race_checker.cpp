#include <algorithm>
#include <string_view>

#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/emulated/race_checker.h>

namespace twinmem::detail {
namespace {

std::string_view name_of(RaceChecker::Actor actor) {
  constexpr std::array<std::string_view, kStreamCount> kNames = {
      "the compute stream", "the host-to-device stream", "the device-to-host stream",
      "the CPU stream"};
  return actor ? kNames.at(static_cast<std::size_t>(*actor)) : "the calling thread";
}

void merge(RaceChecker::Clock& into, const RaceChecker::Clock& other) {
  for (std::size_t i = 0; i < kStreamCount; ++i) into.at(i) = std::max(into.at(i), other.at(i));
}

}  // namespace

RaceChecker::Clock RaceChecker::now(Stream stream) const {
  Clock clock = streams_.at(static_cast<std::size_t>(stream));
  merge(clock, caller_);
  return clock;
}

void RaceChecker::learn(Actor actor, const Clock& clock) {
  merge(actor ? streams_.at(static_cast<std::size_t>(*actor)) : caller_, clock);
}

void RaceChecker::split_at(std::uintptr_t address) {
  auto range = ranges_.lower_bound(address);
  if (range == ranges_.begin() || (--range)->second.end <= address) return;
  const Range rest = range->second;
  range->second.end = address;
  ranges_.emplace(address, rest);
}

void RaceChecker::access(Actor actor, const void* data, std::int64_t bytes, bool write) {
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t end = start + bytes;
  const Clock known = actor ? now(*actor) : caller_;
  const auto own = static_cast<std::size_t>(actor.value_or(Stream::Compute));
  const std::int64_t tick = actor ? ++streams_.at(own).at(own) : 0;
  split_at(start);
  split_at(end);
  for (std::uintptr_t at = start; at < end;) {
    auto range = ranges_.lower_bound(at);
    if (range == ranges_.end() || range->first > at) {
      const std::uintptr_t until = range == ranges_.end() ? end : std::min(end, range->first);
      range = ranges_.emplace(at, Range{.end = until}).first;
    }
    Range& seen = range->second;
    for (std::size_t other = 0; other < kStreamCount; ++other) {
      const bool after_write = seen.writes.at(other) > known.at(other);
      if (after_write || (write && seen.reads.at(other) > known.at(other))) {
        fail<DeviceError>("race on the emulated device: a ", write ? "write" : "read", " of ",
                          bytes, " bytes by ", name_of(actor), " is not ordered after a ",
                          after_write ? "write" : "read", " by ",
                          name_of(static_cast<Stream>(other)));
      }
    }
    if (actor) (write ? seen.writes : seen.reads).at(own) = tick;
    at = seen.end;
  }
}

void RaceChecker::forget(const void* data, std::int64_t bytes) {
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  split_at(start);
  split_at(start + bytes);
  ranges_.erase(ranges_.lower_bound(start), ranges_.lower_bound(start + bytes));
}

}  // namespace twinmem::detail
