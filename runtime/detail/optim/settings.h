#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>

#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace at {
class Tensor;
}

namespace twinmem::detail {

/// The settings that hold for every update rule. `optim::AdamOptions` describes each.
struct StepOptions {
  std::optional<double> max_grad_norm;
  double loss_scale = 1;
  std::int64_t loss_scale_growth_interval = 0;
  bool accumulate_in_fp32 = false;
  std::optional<double> cpu_share;
  std::uint32_t seed = 0;
  std::function<void(at::Tensor&)> sum_over_ranks;
};

/// Throws InvalidArgumentError unless `holds`.
inline void require(bool holds, const char* name, double value, const char* range) {
  if (!holds) fail<InvalidArgumentError>(name, " is ", value, ", but must be ", range);
}

inline void require_not_negative(const char* name, double value) {
  require(std::isfinite(value) && value >= 0, name, value, "zero or more");
}

inline void require_loss_scale(double value) {
  require(value >= 0x1p-24 && value <= 0x1p100, "loss_scale", value, "between 2^-24 and 2^100");
}

}  // namespace twinmem::detail
