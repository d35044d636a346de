#pragma once

#include <cstdint>
#include <vector>

#include <twinmem/tracer/trace.h>

// Model data and activations are under different limits, and most policies place only the first.
// These functions take a trace apart accordingly.
namespace twinmem::detail {

bool has_activations(const Trace& trace);
/// The same uses, but each activation has no bytes.
Trace model_data_of(Trace trace);
/// The same uses, but all model data has no bytes.
Trace activations_of(Trace trace);
/// For each period, the bytes of all tensors that exist in it.
std::vector<std::int64_t> existing_bytes(const Trace& trace);
/// The trace as a runtime that leaves activations alone would have recorded it: they count as
/// non-model memory and have no uses, and kept results are computed again.
Trace with_resident_activations(const Trace& trace);
/// The recent iterations, one after the other, as one. It has no times, and its activations are
/// those of the smallest batch.
Trace unrolled(const Trace& trace);

}  // namespace twinmem::detail
