#pragma once

#include <algorithm>
#include <cstdint>

// How the CUDA kernels divide a tensor among their threads.
namespace twinmem::detail {

inline constexpr int kThreads = 256;

/// Elements that a thread moves with one instruction.
template <typename T, int Width>
struct alignas(sizeof(T) * Width < 16 ? sizeof(T) * Width : 16) Vector {
  T at[Width];
};

inline bool aligned(const void* data) {
  return reinterpret_cast<std::uintptr_t>(data) % 16 == 0;
}

inline int block_count(std::int64_t count, int width, std::int64_t most) {
  return static_cast<int>(std::min(most, count / (width * kThreads) + 1));
}

}  // namespace twinmem::detail
