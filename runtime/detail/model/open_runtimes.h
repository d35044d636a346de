#pragma once

#include <memory>
#include <span>

#include <twinmem/runtime/detail/engine/pins.h>
#include <twinmem/runtime/detail/model/distribution.h>

// The way from a tensor to its runtime. PyTorch's dispatcher and the optimizer are given nothing
// but tensors, so they start here. Calls need the Lock.
namespace twinmem::detail {

class RuntimeCore;

/// A runtime enters itself when it is made, and leaves when it closes.
void add_open_runtime(RuntimeCore& runtime);
void remove_open_runtime(RuntimeCore& runtime);
std::span<RuntimeCore* const> open_runtimes();

/// The open runtime that manages the memory of `tensor`, or null.
RuntimeCore* runtime_of(const at::Tensor& tensor);
/// Tells each runtime's `Changes`. `add_uses` does so itself.
void note_write(const at::Tensor& tensor);
/// The distribution that must gather `tensor` before it has memory, or null.
std::shared_ptr<Distribution> gatherer_of(const at::Tensor& tensor);
/// The distribution that shards this Parameter, or null.
std::shared_ptr<Distribution> distribution_of(const at::Tensor& parameter);

/// The distribution that has a say in this op, or null.
std::shared_ptr<Distribution> distribution_for(const OpCall& call);

struct TensorAccess {
  const at::Tensor* tensor = nullptr;
  Access access = Access::Read;
};

/// Gathers those of the user's tensors that are sharded, and adds all to `pins`. It may give up the
/// Lock to wait for other ranks.
void add_uses(Pins& pins, std::span<const TensorAccess> uses);
void add_uses(Pins& pins, std::span<const at::Tensor> tensors, Access access);

}  // namespace twinmem::detail
