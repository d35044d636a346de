#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <twinmem/placement/policies.h>

namespace twinmem {

/// How a policy fared in one scenario of `check_policy`.
struct ScenarioResult {
  std::string scenario;
  /// Bytes moved in both directions, over all iterations.
  std::int64_t move_volume = 0;
  /// The model data did not fit, and the policy threw OutOfMemoryError rather than evict.
  bool refused = false;
};

/// Runs a policy through the situations that a manager can put it in, with no device and no data.
/// One object serves all scenarios in turn, as it would serve a replay and then training. Throws
/// PolicyError, which names the scenario, at the first answer that a manager would refuse.
TWINMEM_API std::vector<ScenarioResult> check_policy(const PolicyChoice& policy);

}  // namespace twinmem
