#pragma once

#include <string>

#include <twinmem/placement/detail/residency.h>

namespace twinmem::detail {

/// Makes `residency` follow a trace from an earlier run, whose ids may differ. Tensors are matched
/// by name and kind, and ids are set aside for those still to come, such as gradients. If the trace
/// is of other tensors, it throws InvalidArgumentError, naming `source`, and changes nothing.
void follow_saved_trace(Residency& residency, const Trace& saved, const std::string& source);

}  // namespace twinmem::detail
