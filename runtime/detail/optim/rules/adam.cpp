#include <twinmem/runtime/detail/optim/kernels/launch.h>
#include <twinmem/runtime/detail/optim/rules/adam.h>
#include <twinmem/runtime/detail/optim/settings.h>

namespace twinmem::detail {
namespace {

constexpr Kernel<AdamJob> kKernel{&adam_on_cpu, TWINMEM_IF_CUDA(&adam_on_cuda)};

class AdamRule final : public UpdateRule {
 public:
  AdamRule(const AdamSettings& settings, c10::ScalarType moments_dtype)
      : settings_(settings), moments_dtype_(moments_dtype) {}

  [[nodiscard]] StateParts parts(c10::ScalarType weight_type) const override {
    using Role = StatePart::Role;
    StateParts parts;
    if (weight_type == c10::kBFloat16) parts.push_back({"remainder", c10::kShort, Role::Remainder});
    if (weight_type == c10::kHalf) parts.push_back({"master", c10::kFloat, Role::Master});
    parts.push_back({"exp_avg", moments_dtype_});
    parts.push_back({"exp_avg_sq", moments_dtype_});
    return parts;
  }

  void update(const UpdateJob& job, c10::DeviceType device) const override {
    const std::size_t moments = job.weight_format == Format::Fp32 ? 0 : 1;
    kKernel(device, {job, moments > 0 ? job.state[0] : nullptr, job.state[moments],
                     job.state[moments + 1], format_of(moments_dtype_), settings_});
  }

 private:
  AdamSettings settings_;
  c10::ScalarType moments_dtype_;
};

}  // namespace

std::shared_ptr<UpdateRule> make_adam_rule(const AdamSettings& settings,
                                           c10::ScalarType moments_dtype) {
  require_not_negative("lr", settings.lr);
  require_not_negative("eps", settings.eps);
  require_not_negative("weight_decay", settings.weight_decay);
  for (const double beta : {settings.beta1, settings.beta2}) {
    require(beta >= 0 && beta < 1, "a beta", beta, "in [0, 1)");
  }
  if (moments_dtype != c10::kFloat && moments_dtype != c10::kBFloat16) {
    fail<InvalidArgumentError>("moments_dtype is float32 or bfloat16, not ",
                               c10::toString(moments_dtype));
  }
  return std::make_shared<AdamRule>(settings, moments_dtype);
}

}  // namespace twinmem::detail
