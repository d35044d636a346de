#pragma once

#include <memory>

#include <c10/cuda/CUDACachingAllocator.h>

#include <twinmem/stateful_tensor/detail/cuda/cache.h>

namespace twinmem::detail {

/// One device's part of PyTorch's own CUDA allocator, which must outlive the result.
std::unique_ptr<DeviceCache> cache_of(c10::cuda::CUDACachingAllocator::CUDAAllocator& allocator,
                                      c10::DeviceIndex device);

/// Turns expandable segments on for the process, unless the user has chosen either way. Model data
/// and activations take turns in the same memory. With fixed segments, one small tensor keeps a
/// whole segment from being reused, so an eviction would not make room.
void prefer_expandable_segments();

}  // namespace twinmem::detail
