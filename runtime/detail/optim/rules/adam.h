#pragma once

#include <memory>

#include <twinmem/runtime/detail/optim/kernels/adam_math.h>
#include <twinmem/runtime/detail/optim/rules/rule.h>

namespace twinmem::detail {

/// Adam with the precision of an fp32 master weight. The moments are fp32, or bf16 with stochastic
/// rounding. Throws InvalidArgumentError for a setting that is out of range.
TWINMEM_API std::shared_ptr<UpdateRule> make_adam_rule(const AdamSettings& settings,
                                                       c10::ScalarType moments_dtype);

}  // namespace twinmem::detail
