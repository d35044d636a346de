#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include <twinmem/stateful_tensor/export.h>

namespace twinmem {

/// `Free` has no payload. Only a tensor in one of the three `Hold` states can be evicted.
enum class TensorState : std::uint8_t { Free, Hold, HoldAfterFwd, HoldAfterBwd, Compute };
inline constexpr std::size_t kTensorStateCount = 5;

/// All kinds but `Activation` are model data. Only a runtime makes activations.
enum class TensorKind : std::uint8_t { Weight, Gradient, OptimizerState, Other, Activation };
inline constexpr std::size_t kTensorKindCount = 5;

enum class Place : std::uint8_t { Host, Device };

/// A tensor's number within one manager. Ids rise in order of registration.
using TensorId = std::int32_t;

/// "HOLD_AFTER_FWD".
TWINMEM_API std::string_view to_string(TensorState state);
/// "optimizer_state".
TWINMEM_API std::string_view to_string(TensorKind kind);

}  // namespace twinmem
