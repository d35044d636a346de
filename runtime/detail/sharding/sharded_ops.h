#pragma once

#include <c10/util/FunctionRef.h>

#include <twinmem/runtime/detail/torch/op_call.h>

namespace twinmem::detail {

/// Gives an op on sharded weights or on the shares of gradients its meaning across the ranks. Norms
/// and overflow checks cover all ranks, a write to a weight waits for all, and an op that would
/// take a share for the whole gradient is refused. Any other is left to `run_locally`.
void run_sharded_op(const OpCall& call, c10::function_ref<void()> run_locally);

}  // namespace twinmem::detail
