#pragma once

#include <cstdint>
#include <memory>

#include <twinmem/stateful_tensor/detail/gauge.h>

namespace twinmem::detail {

/// Puts `gauge` in front of PyTorch's CUDA allocator for one device, for the life of the process.
/// All memory still comes from that allocator, and its statistics and settings keep working.
void attach_cuda_gauge(int device, std::shared_ptr<Gauge> gauge);
/// Past this many allocated bytes, an allocation asks the gauge for room before it tries. A try
/// that fails costs a synchronisation.
void set_cuda_reclaim_threshold(int device, std::int64_t bytes);

}  // namespace twinmem::detail
