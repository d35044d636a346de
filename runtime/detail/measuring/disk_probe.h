#pragma once

#include <cstdint>
#include <filesystem>

#include <twinmem/stateful_tensor/export.h>

namespace twinmem::detail {

struct DiskRates {
  std::int64_t free_bytes = 0;
  /// Reads and writes pass the page cache by.
  bool direct = false;
  /// The folder is really RAM.
  bool in_ram = false;
  /// Zero if nothing was measured.
  double read_bytes_per_second = 0;
  double write_bytes_per_second = 0;
};

/// Writes up to `bytes` to a spill file in `folder` as a runtime would, and reads them back. It is
/// exported for `twinmem doctor` and `twinmem plan`.
TWINMEM_API DiskRates measure_disk(const std::filesystem::path& folder, std::int64_t bytes);

}  // namespace twinmem::detail
