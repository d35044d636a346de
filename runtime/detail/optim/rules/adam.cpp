#include <twinmem/runtime/detail/optim/kernels/adam8bit_math.h>
#include <twinmem/runtime/detail/optim/kernels/launch.h>
#include <twinmem/runtime/detail/optim/rules/adam.h>
#include <twinmem/runtime/detail/optim/settings.h>

namespace twinmem::detail {
namespace {

using namespace adam_keys;
using Role = StatePart::Role;

constexpr Kernel<AdamJob> kKernel{&adam_on_cpu, TWINMEM_IF_CUDA(&adam_on_cuda)};
constexpr Kernel<Adam8bitJob> kKernel8bit{&adam8bit_on_cpu, TWINMEM_IF_CUDA(&adam8bit_on_cuda)};

/// Smaller weights, such as most biases and norms, are sensitive and take no memory to speak of.
constexpr std::int64_t kLeastCodedElements = 4096;

StateParts wide_parts(c10::ScalarType weight_type, c10::ScalarType moments_dtype) {
  StateParts parts;
  if (weight_type == c10::kBFloat16) parts.push_back({kRemainder, c10::kShort, Role::Remainder});
  if (weight_type == c10::kHalf) parts.push_back({kMaster, c10::kFloat, Role::Master});
  parts.push_back({kFirst, moments_dtype});
  parts.push_back({kSecond, moments_dtype});
  return parts;
}

StateParts coded_parts(c10::ScalarType weight_type) {
  StateParts parts;
  if (format_of(weight_type) != Format::Fp32) {
    parts.push_back({kRemainder, c10::kChar, Role::Remainder});
  }
  parts.push_back({kFirstCodes, c10::kChar});
  parts.push_back({kSecondCodes, c10::kByte});
  parts.push_back({kScales, c10::kInt, Role::Moment, kCodeBlock});
  return parts;
}

class AdamRule final : public UpdateRule {
 public:
  AdamRule(const AdamSettings& settings, c10::ScalarType moments_dtype)
      : settings_(settings), moments_dtype_(moments_dtype) {}

  [[nodiscard]] StateParts parts(c10::ScalarType weight_type) const override {
    return wide_parts(weight_type, moments_dtype_);
  }
  [[nodiscard]] std::vector<StateParts> forms(c10::ScalarType weight_type) const override {
    return {parts(weight_type), coded_parts(weight_type)};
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

class Adam8bitRule final : public UpdateRule {
 public:
  explicit Adam8bitRule(const AdamSettings& settings)
      : settings_(settings), wide_(make_adam_rule(settings, c10::kFloat)) {}

  [[nodiscard]] StateParts parts(c10::ScalarType weight_type) const override {
    return coded_parts(weight_type);
  }
  [[nodiscard]] std::vector<StateParts> forms(c10::ScalarType weight_type) const override {
    return wide_->forms(weight_type);
  }
  [[nodiscard]] std::shared_ptr<const UpdateRule> stand_in(std::int64_t elements,
                                                           bool whole_granules) const override {
    return elements >= kLeastCodedElements && whole_granules ? nullptr : wide_;
  }
  [[nodiscard]] std::int64_t granule() const override { return kCodeBlock; }

  void update(const UpdateJob& job, c10::DeviceType device) const override {
    const std::size_t moments = job.weight_format == Format::Fp32 ? 0 : 1;
    kKernel8bit(device, {job, static_cast<std::int8_t*>(moments > 0 ? job.state[0] : nullptr),
                         static_cast<std::int8_t*>(job.state[moments]),
                         static_cast<std::uint8_t*>(job.state[moments + 1]),
                         static_cast<std::uint32_t*>(job.state[moments + 2]), settings_});
  }

 private:
  AdamSettings settings_;
  std::shared_ptr<const UpdateRule> wide_;
};

}  // namespace

std::shared_ptr<UpdateRule> make_adam8bit_rule(const AdamSettings& settings) {
  return std::make_shared<Adam8bitRule>(settings);
}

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
