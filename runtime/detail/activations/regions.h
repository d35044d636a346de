#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include <twinmem/runtime/detail/activations/forward_scope.h>
#include <twinmem/runtime/detail/activations/kept_results.h>

// Matches each op of a recomputation with the op of the forward that it repeats. See Note [Kept
// results]. Calls need no Lock.
namespace twinmem::detail {

/// The costly ops of a stretch of the forward that backward may run again, in order.
struct Region {
  struct Op {
    std::size_t signature = 0;
    /// The number that autograd's next node would have had.
    std::uint64_t node_number = 0;
    /// Null if the op is of no interest, or has been repeated.
    std::unique_ptr<KeptResults::Record> record;
  };

  std::vector<Op> ops;
  bool has_records = false;
};

/// Whether this thread is in a recomputation that saved-tensor hooks have started.
bool recomputing_under_hooks();
/// Call it for each save, with the scope if there is one. The result is for
/// `SaveObserver::Interest::around_unpack`.
std::function<std::shared_ptr<void>()> follow_save(ForwardScope* scope);
/// Runs `op`, or answers it with a kept result.
void run_in_region(CostlyOp& op);

}  // namespace twinmem::detail
