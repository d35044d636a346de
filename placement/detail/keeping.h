#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <twinmem/stateful_tensor/export.h>

// Chooses the results that are kept for a recomputation. It is exported for `twinmem plan`.
namespace twinmem::detail {

/// The result of one op in a part of the forward that backward computes again.
struct Keepable {
  /// How long the op takes in one iteration.
  double seconds = 0;
  double flops = 0;
  /// The size of its results in one iteration, and the most that exists at once.
  std::int64_t bytes = 0;
  std::int64_t held_bytes = 0;
};

struct KeepingRoom {
  /// What the device has left at its peak with no result kept. Below zero, that much must leave it.
  std::int64_t spare_device_bytes = 0;
  /// All that the host can hold.
  std::int64_t host_bytes = 0;
  /// Each way, with both busy.
  double link_bytes_per_second = 0;
};

/// Takes results by the time that they save for each byte: first into spare device memory, and
/// then to the host, if their copies cost less than they save.
TWINMEM_API std::vector<bool> choose_kept(std::span<const Keepable> results,
                                          const KeepingRoom& room);

/// What a choice rests on.
struct KeepingGrounds {
  KeepingRoom room;
  /// Of all results in one iteration, kept or not.
  std::int64_t result_bytes = 0;
};

/// Whether a choice is to be made anew: the room has shrunk, the results have grown, or the link
/// has proved faster. A slower link needs no rule, since it shows in results that are dropped.
TWINMEM_API bool outdated(const KeepingGrounds& then, const KeepingGrounds& now,
                          std::int64_t capacity_bytes);

}  // namespace twinmem::detail
