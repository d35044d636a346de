#pragma once

#include <memory>

#include <twinmem/runtime/detail/optim/kernels/adam_math.h>
#include <twinmem/runtime/detail/optim/rules/rule.h>

// Both functions throw InvalidArgumentError for a setting that is out of range.
namespace twinmem::detail {

/// The keys of Adam's state.
namespace adam_keys {
inline constexpr std::string_view kRemainder = "remainder";
inline constexpr std::string_view kMaster = "master";
inline constexpr std::string_view kFirst = "exp_avg";
inline constexpr std::string_view kSecond = "exp_avg_sq";
inline constexpr std::string_view kFirstCodes = "exp_avg_codes";
inline constexpr std::string_view kSecondCodes = "exp_avg_sq_codes";
inline constexpr std::string_view kScales = "moment_scales";
}  // namespace adam_keys

/// Adam with the precision of an fp32 master weight. The moments are fp32, or bf16 with stochastic
/// rounding.
TWINMEM_API std::shared_ptr<UpdateRule> make_adam_rule(const AdamSettings& settings,
                                                       c10::ScalarType moments_dtype);

/// Adam with a byte for each moment and one more for the master. The fp32 rule stands in for it on
/// small weights, and on those that have no whole blocks.
TWINMEM_API std::shared_ptr<UpdateRule> make_adam8bit_rule(const AdamSettings& settings);

}  // namespace twinmem::detail
