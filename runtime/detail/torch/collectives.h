#pragma once

#include <ATen/core/ivalue.h>

#include <twinmem/runtime/detail/engine/pins.h>

namespace twinmem::detail {

/// Keeps `pins` until the Work among the `results` of a c10d op has ended.
void hold_until_done(Pins pins, c10::ArrayRef<c10::IValue> results);
/// Needs the Lock.
void release_finished_collectives();

}  // namespace twinmem::detail
