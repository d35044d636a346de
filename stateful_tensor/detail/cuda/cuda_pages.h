#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include <twinmem/stateful_tensor/detail/cuda/cache.h>

// The driver's calls for virtual memory, which stitching is built on.
namespace twinmem::detail {

/// Tries what an expandable segment needs: addresses for the whole card, and a page mapped there.
/// Some virtual GPUs and WSL2 drivers refuse that.
bool can_map_cuda_pages(c10::DeviceIndex device, std::size_t card_bytes);

/// The pages that lie wholly inside a range. Memory from cudaMalloc has none.
std::vector<Page> whole_cuda_pages(const void* data, std::size_t bytes);

/// Maps `pages` for use on the current stream of `device`. CUDA allows mapping and unmapping to
/// wait for the GPU, but in driver 580 they do not. Throws DeviceError.
std::unique_ptr<PageMapping> map_cuda_pages(std::span<const Page> pages, c10::DeviceIndex device);

}  // namespace twinmem::detail
