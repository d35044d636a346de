#include <algorithm>

#include <twinmem/runtime/detail/checkpoint/streaming.h>
#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {
namespace {

/// Copies between `staged` and the bytes of `tensor` from its element `first` on.
void exchange(const at::Tensor& tensor, std::int64_t first, const at::Tensor& staged, bool write) {
  const Lock lock;
  const auto bytes = static_cast<std::int64_t>(staged.nbytes());
  const std::int64_t begin = (tensor.storage_offset() + first) * tensor.element_size();
  const at::Tensor here = bytes_of(staged.storage(), 0, bytes);
  if (const Managed found = locate(tensor)) {
    found.engine->exchange(tensor.storage(), begin, here, write);
    return;
  }
  const at::Tensor there = bytes_of(tensor.storage(), begin, begin + bytes);
  (write ? there : here).copy_(write ? here : there);
}

bool in_row_major_order(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

/// Memory in another order, such as channels-last, is staged whole and reordered on the CPU.
at::Tensor stage_extent(const at::Tensor& tensor) {
  at::Tensor extent =
      staging_tensor(extent_bytes(tensor) / tensor.element_size(), tensor.scalar_type());
  exchange(tensor, 0, extent, false);
  return extent;
}

void each_slice(const at::Tensor& tensor, const SliceVisitor& visit) {
  const std::int64_t step = std::min(tensor.numel(), kSliceBytes / tensor.element_size());
  const at::Tensor buffer = staging_tensor(step, tensor.scalar_type());
  for (std::int64_t first = 0; first < tensor.numel(); first += step) {
    visit(buffer.narrow(0, 0, std::min(step, tensor.numel() - first)), first);
  }
}

}  // namespace

at::Tensor staging_tensor(std::int64_t numel, c10::ScalarType dtype) {
  const auto bytes = numel * static_cast<std::int64_t>(c10::elementSize(dtype));
  return bytes_of(plain_cpu_storage(bytes)).view(dtype);
}

void stream_out(const at::Tensor& tensor, const SliceVisitor& take) {
  if (tensor.numel() == 0) return;
  if (in_row_major_order(tensor)) {
    each_slice(tensor, [&](const at::Tensor& slice, std::int64_t first) {
      exchange(tensor, first, slice, false);
      take(slice, first);
    });
    return;
  }
  const at::Tensor flat = staging_tensor(tensor.numel(), tensor.scalar_type());
  flat.view(tensor.sizes()).copy_(tensor_on(stage_extent(tensor).storage(), tensor));
  take(flat, 0);
}

void stream_in(const at::Tensor& tensor, const SliceVisitor& fill) {
  if (tensor.numel() == 0) return;
  // A backward that still needs the old values must fail, as after any other write.
  count_write(tensor);
  if (in_row_major_order(tensor)) {
    each_slice(tensor, [&](const at::Tensor& slice, std::int64_t first) {
      fill(slice, first);
      exchange(tensor, first, slice, true);
    });
    return;
  }
  const at::Tensor flat = staging_tensor(tensor.numel(), tensor.scalar_type());
  fill(flat, 0);
  const at::Tensor extent = stage_extent(tensor);
  at::Tensor target = tensor_on(extent.storage(), tensor);
  at::Tensor source = flat.view(tensor.sizes());
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    // An expanded dimension has one value, and `copy_` refuses to write it many times.
    if (tensor.stride(dim) != 0) continue;
    target = target.narrow(dim, 0, 1);
    source = source.narrow(dim, 0, 1);
  }
  target.copy_(source);
  exchange(tensor, 0, extent, true);
}

void read_elements(const at::Tensor& tensor, std::int64_t first, const at::Tensor& staged) {
  if (in_row_major_order(tensor)) {
    exchange(tensor, first, staged, false);
    return;
  }
  stream_out(tensor, [&](const at::Tensor& whole, std::int64_t /*zero*/) {
    staged.copy_(whole.narrow(0, first, staged.numel()));
  });
}

void write_elements(const at::Tensor& tensor, std::int64_t first, const at::Tensor& staged) {
  if (in_row_major_order(tensor)) {
    count_write(tensor);
    exchange(tensor, first, staged, true);
    return;
  }
  stream_in(tensor, [&](const at::Tensor& whole, std::int64_t /*zero*/) { whole.copy_(staged); });
}

at::Tensor copy_out(const at::Tensor& tensor) {
  return stage_extent(tensor);
}

void copy_in(const at::Tensor& tensor, const at::Tensor& copy) {
  exchange(tensor, 0, copy, true);
}

}  // namespace twinmem::detail
