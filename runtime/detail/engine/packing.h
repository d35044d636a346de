#pragma once

#include <twinmem/runtime/detail/engine/engine.h>

namespace twinmem::detail {

/// Packs small weights and small optimizer state, in order of first use, into packs that move as
/// one, and rewrites the trace to match. A small copy runs at a fraction of the link's rate.
/// Members keep their own storages, since savers take a shared storage for a tie. Call it between
/// iterations.
void pack_small_tensors(Engine& engine);

/// Makes those packs of a loaded trace whose members all exist by now.
void restore_packs(Engine& engine);

}  // namespace twinmem::detail
