#pragma once

#include <cstdint>

namespace twinmem::detail {

constexpr std::int64_t divide_up(std::int64_t amount, std::int64_t divisor) {
  return (amount + divisor - 1) / divisor;
}

constexpr std::int64_t round_up(std::int64_t amount, std::int64_t multiple) {
  return divide_up(amount, multiple) * multiple;
}

}  // namespace twinmem::detail
