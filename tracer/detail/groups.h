#pragma once

#include <cstdint>

#include <twinmem/tracer/trace.h>

namespace twinmem::detail {

/// Gives each use the non-model memory of its period, which the last use of its group holds.
inline void spread_over_groups(Trace& trace) {
  for (std::int64_t i = std::ssize(trace.uses) - 2; i >= 0; --i) {
    if (!trace.uses[i].adjusts) trace.non_model_bytes[i] = trace.non_model_bytes[i + 1];
  }
}

}  // namespace twinmem::detail
