#pragma once

#include <cstdint>

#include <twinmem/stateful_tensor/device.h>

// What `twinmem doctor` measures. Exported for the Python binding alone.
namespace twinmem::detail {

struct LinkRates {
  bool pinned = false;
  /// Of mapping, touching and pinning host memory.
  double pin_bytes_per_second = 0;
  double h2d_bytes_per_second = 0;
  double d2h_bytes_per_second = 0;
  /// In each direction, while both run.
  double both_bytes_per_second = 0;
};

/// Copies `bytes` a few times on the streams that training uses, and keeps the best of each rate.
/// It takes twice `bytes` on the host and on the device.
TWINMEM_API LinkRates measure_link(const Device& device, std::int64_t bytes);

struct Machine {
  std::int64_t physical_host_bytes = 0;
  /// These two include a container's limits.
  std::int64_t available_host_bytes = 0;
  int usable_cores = 0;
  int gpu_count = 0;
};

TWINMEM_API Machine describe_machine();

}  // namespace twinmem::detail
