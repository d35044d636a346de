#pragma once

#include <array>
#include <cstdint>
#include <numeric>

#include <twinmem/stateful_tensor/tensor_state.h>

namespace twinmem {

/// Bytes of payload by place and state. A tensor counts once, where its value is: the host copy of
/// a tensor that is on the device does not count.
class Ledger {
 public:
  [[nodiscard]] std::int64_t bytes(Place place, TensorState state) const {
    return bytes_.at(static_cast<std::size_t>(place)).at(static_cast<std::size_t>(state));
  }

  [[nodiscard]] std::int64_t bytes(Place place) const {
    const auto& row = bytes_.at(static_cast<std::size_t>(place));
    return std::accumulate(row.begin(), row.end(), std::int64_t{0});
  }

  void add(Place place, TensorState state, std::int64_t bytes) {
    bytes_.at(static_cast<std::size_t>(place)).at(static_cast<std::size_t>(state)) += bytes;
  }

 private:
  std::array<std::array<std::int64_t, kTensorStateCount>, 2> bytes_{};
};

}  // namespace twinmem
