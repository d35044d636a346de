#pragma once

#include <memory>

#include <twinmem/stateful_tensor/detail/cuda/room.h>
#include <twinmem/stateful_tensor/detail/gauge.h>

namespace twinmem::detail {

/// Puts a room with `gauge` in front of PyTorch's CUDA allocator for one device, for the life of
/// the process. All memory still comes from that allocator, and its statistics and settings keep
/// working.
CudaRoom& attach_cuda_room(int device, std::shared_ptr<Gauge> gauge);

}  // namespace twinmem::detail
