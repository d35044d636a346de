#pragma once

#include <cstdint>
#include <functional>

#include <ATen/core/Tensor.h>

#include <twinmem/stateful_tensor/export.h>

// The values of any tensor pass through a small CPU buffer. A managed tensor is read or written
// where it is: that is no use of it, and moves nothing else.
namespace twinmem::detail {

inline constexpr std::int64_t kSliceBytes = std::int64_t{1} << 20;

/// Gets a flat CPU tensor, and the row-major position of its first element.
using SliceVisitor = std::function<void(const at::Tensor& slice, std::int64_t first)>;

/// Shows `take` all values of `tensor`, in order.
void stream_out(const at::Tensor& tensor, const SliceVisitor& take);
/// Has `fill` give all values of `tensor`, in order.
void stream_in(const at::Tensor& tensor, const SliceVisitor& fill);

/// Copies the row-major elements of `tensor` from `first` on into a `staging_tensor`, and back. A
/// tensor whose memory is in another order is staged whole for each call, and written only whole.
void read_elements(const at::Tensor& tensor, std::int64_t first, const at::Tensor& staged);
void write_elements(const at::Tensor& tensor, std::int64_t first, const at::Tensor& staged);

/// A flat CPU tensor without values, which counts for no emulated device.
at::Tensor staging_tensor(std::int64_t numel, c10::ScalarType dtype);

/// The memory of a dense tensor, copied to the CPU, and the way back. Neither needs device memory.
/// They are exported for the Python binding alone.
TWINMEM_API at::Tensor copy_out(const at::Tensor& tensor);
TWINMEM_API void copy_in(const at::Tensor& tensor, const at::Tensor& copy);

}  // namespace twinmem::detail
