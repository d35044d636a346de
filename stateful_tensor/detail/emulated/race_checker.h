#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include <absl/container/btree_map.h>

#include <twinmem/stateful_tensor/detail/backend.h>

namespace twinmem::detail {

/// Checks that accesses to the same bytes are ordered by events, with vector clocks. It looks at
/// the order in which work is queued, not at when it runs, so a missing wait is found on every run.
class RaceChecker {
 public:
  /// For each stream, how many of its accesses are known to be over.
  using Clock = std::array<std::int64_t, kStreamCount>;
  /// A stream, or with no value the calling thread.
  using Actor = std::optional<Stream>;

  [[nodiscard]] Clock now(Stream stream) const;
  /// `actor` learns that everything up to `clock` is over.
  void learn(Actor actor, const Clock& clock);
  /// Throws DeviceError if the access races with an earlier one.
  void access(Actor actor, const void* data, std::int64_t bytes, bool write);
  void forget(const void* data, std::int64_t bytes);

 private:
  struct Range {
    std::uintptr_t end = 0;
    Clock reads{};
    Clock writes{};
  };

  /// Makes `address` the boundary of any range that spans it.
  void split_at(std::uintptr_t address);

  std::array<Clock, kStreamCount> streams_{};
  Clock caller_{};
  /// Disjoint ranges by start.
  absl::btree_map<std::uintptr_t, Range> ranges_;
};

}  // namespace twinmem::detail
