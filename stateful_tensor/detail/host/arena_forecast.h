#pragma once

#include <cstdint>
#include <map>
#include <set>

#include <twinmem/stateful_tensor/export.h>

namespace twinmem::detail {

/// How much a `HostArena` with no limit would map for a series of requests. It maps nothing itself,
/// and leaves out the unused ends of slabs. It is exported for `twinmem plan`.
class TWINMEM_API ArenaForecast {
 public:
  /// Gives `holder` a buffer, unless it has one. `loose` is `HostArena::Fit::Loose`.
  void take(std::int64_t holder, std::int64_t bytes, bool loose);
  /// Frees the buffer of `holder`, if it has one.
  void give_back(std::int64_t holder);
  [[nodiscard]] std::int64_t peak_mapped_bytes() const { return peak_mapped_bytes_; }
  /// How much a new arena could map on this machine now.
  [[nodiscard]] static std::int64_t room_bytes();

 private:
  struct Buffer {
    std::int64_t bytes = 0;
    bool loose = false;
  };

  std::map<std::int64_t, Buffer> held_;
  /// The sizes of the free buffers.
  std::multiset<std::int64_t> free_exact_;
  std::multiset<std::int64_t> free_loose_;
  std::int64_t mapped_bytes_ = 0;
  std::int64_t used_bytes_ = 0;
  std::int64_t peak_mapped_bytes_ = 0;
  std::int64_t peak_used_bytes_ = 0;
};

}  // namespace twinmem::detail
