#pragma once

#include <vector>

#include <ATen/core/Tensor.h>
#include <absl/functional/function_ref.h>

#include <twinmem/stateful_tensor/export.h>

// Note [Compiled graphs]
// ~~~~~~~~~~~~~~~~~~~~~~
// Inductor's kernels take raw pointers and dispatch no op, so the dispatch key never sees them. But
// every graph, forward or backward, is entered through one Python call that knows its inputs and
// which of them it writes. The binding wraps that call, and a graph then counts as one op:
//
// - Its managed inputs are gathered, updated and pinned for as long as it runs. Unlike a unit's
//   pins, these never give way.
// - If they do not fit together, those that it writes are still pinned, or it is refused. The
//   others are read where they are, which for an evicted tensor is its pinned host copy.
namespace twinmem::detail {

struct GraphInput {
  at::Tensor tensor;
  bool written = false;
};

/// Calls `graph` as an op on `inputs`. It keeps only the model data among them alive, so that the
/// graph can free its activations as it goes. It is exported for the Python binding alone.
TWINMEM_API void run_compiled(std::vector<GraphInput> inputs, absl::FunctionRef<void()> graph);

}  // namespace twinmem::detail
