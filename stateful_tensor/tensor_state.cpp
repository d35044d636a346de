#include <array>

#include <twinmem/stateful_tensor/tensor_state.h>

namespace twinmem {

std::string_view to_string(TensorState state) {
  constexpr std::array<std::string_view, kTensorStateCount> kNames = {
      "FREE", "HOLD", "HOLD_AFTER_FWD", "HOLD_AFTER_BWD", "COMPUTE"};
  return kNames.at(static_cast<std::size_t>(state));
}

std::string_view to_string(TensorKind kind) {
  constexpr std::array<std::string_view, kTensorKindCount> kNames = {
      "weight", "gradient", "optimizer_state", "other", "activation"};
  return kNames.at(static_cast<std::size_t>(kind));
}

}  // namespace twinmem
