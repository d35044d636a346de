#pragma once

#include <array>
#include <cstdint>
#include <functional>

#include <twinmem/stateful_tensor/tensor_state.h>

namespace twinmem {

/// What one iteration moved, or the sum over all. A move counts in the iteration that ordered it.
struct IterationStats {
  /// The iteration's number, from 0. In the totals, the number of finished iterations.
  std::int64_t iteration = 0;
  /// It kept to the trace of an earlier iteration.
  bool steady = false;

  std::int64_t h2d_bytes = 0;
  std::int64_t d2h_bytes = 0;
  /// Both directions together.
  std::int64_t move_volume = 0;
  /// Indexed by `TensorKind`.
  std::array<std::int64_t, kTensorKindCount> h2d_bytes_by_kind{};
  std::array<std::int64_t, kTensorKindCount> d2h_bytes_by_kind{};
  /// Tensors or packs that left the device, with or without a copy.
  std::int64_t evictions = 0;

  /// Model data on the device.
  std::int64_t peak_model_bytes = 0;
  /// All allocated device memory.
  std::int64_t peak_device_bytes = 0;
  /// Pinned host memory.
  std::int64_t peak_host_bytes = 0;

  /// How long compute waited for copies. The call waits until the device has got that far.
  std::function<double()> stall_seconds = [] { return 0.0; };

  /// The activations and kept results that twinmem placed, on the device and the host together.
  std::int64_t peak_activation_bytes = 0;
  /// Results that a recomputation was handed, and so did not compute again.
  std::int64_t kept_bytes = 0;
  /// The share of the updates that the iteration's step gave to the CPU. In the totals, the most.
  double cpu_share = 0;

  /// From the spill file and the files of `weights`, and to the spill file.
  std::int64_t disk_read_bytes = 0;
  std::int64_t disk_written_bytes = 0;
  /// The part of the spill file that was in use.
  std::int64_t peak_disk_bytes = 0;
  /// How long the disk had work, and how long the program waited for it.
  double disk_busy_seconds = 0;
  double disk_wait_seconds = 0;
};

}  // namespace twinmem
