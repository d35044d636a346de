#include <nlohmann/json.hpp>

#include <twinmem/runtime/adam.h>
#include <twinmem/runtime/detail/optim/deferred_updates.h>
#include <twinmem/runtime/detail/optim/rules/adam.h>

namespace twinmem::optim {
namespace {

using namespace detail::adam_keys;

detail::AdamSettings settings_of(const ParamGroup& group, bool usually_decoupled) {
  const bool decoupled = group.decoupled_weight_decay.value_or(usually_decoupled);
  return {.lr = group.lr,
          .beta1 = group.betas.first,
          .beta2 = group.betas.second,
          .eps = group.eps,
          .weight_decay = group.weight_decay.value_or(decoupled ? 0.01 : 0),
          .decoupled_weight_decay = decoupled,
          .maximize = group.maximize};
}

}  // namespace

Adam::Adam(std::vector<ParamGroup> groups, AdamOptions options, bool decoupled, bool eight_bit)
    : Optimizer(detail::DeferredUpdates::create({options.max_grad_norm, options.loss_scale,
                                                 options.loss_scale_growth_interval,
                                                 options.accumulate_in_fp32, options.cpu_share,
                                                 options.seed, std::move(options.sum_over_ranks)})),
      groups_(std::move(groups)),
      moments_dtype_(options.moments_dtype),
      decoupled_(decoupled),
      eight_bit_(eight_bit) {
  if (eight_bit_ && moments_dtype_ != c10::kFloat) {
    detail::fail<InvalidArgumentError>("AdamW8bit has no moments_dtype. Leave it at its default");
  }
  core().add(Adam::update_groups());
}

std::vector<detail::UpdateGroup> Adam::update_groups() const {
  std::vector<detail::UpdateGroup> groups;
  groups.reserve(groups_.size());
  for (const ParamGroup& group : groups_) {
    const detail::AdamSettings settings = settings_of(group, decoupled_);
    groups.push_back({group.params, eight_bit_ && !group.fp32_state
                                        ? detail::make_adam8bit_rule(settings)
                                        : detail::make_adam_rule(settings, moments_dtype_)});
  }
  return groups;
}

std::string Adam::class_name() const {
  if (eight_bit_) return "AdamW8bit";
  return decoupled_ ? "AdamW" : "Adam";
}

std::string Adam::group_settings(std::size_t group) const {
  const detail::AdamSettings settings = settings_of(groups_.at(group), decoupled_);
  return nlohmann::json{{"lr", settings.lr},
                        {"betas", {{"tuple", {settings.beta1, settings.beta2}}}},
                        {"eps", settings.eps},
                        {"weight_decay", settings.weight_decay},
                        {"decoupled_weight_decay", settings.decoupled_weight_decay},
                        {"maximize", settings.maximize}}
      .dump();
}

std::function<void()> Adam::read_group_settings(std::size_t group, const std::string& json) {
  const auto saved = nlohmann::json::parse(json);
  const auto& betas = saved.at("betas").is_array() ? saved["betas"] : saved["betas"].at("tuple");
  const ParamGroup read{.params = groups_.at(group).params,
                        .lr = saved.at("lr").get<double>(),
                        .betas = {betas.at(0).get<double>(), betas.at(1).get<double>()},
                        .eps = saved.at("eps").get<double>(),
                        .weight_decay = saved.at("weight_decay").get<double>(),
                        .decoupled_weight_decay = saved.at("decoupled_weight_decay").get<bool>(),
                        .maximize = saved.at("maximize").get<bool>(),
                        .fp32_state = groups_[group].fp32_state};
  // Making a rule checks the settings.
  detail::make_adam_rule(settings_of(read, decoupled_), moments_dtype_);
  return [this, group, read] { groups_[group] = read; };
}

void Adam::zero_grad() {
  for (ParamGroup& group : groups_) {
    for (const at::Tensor& weight : group.params) weight.mutable_grad().reset();
  }
}

AdamState Adam::state(const at::Tensor& weight) {
  const detail::WeightState state = core().state(weight);
  const auto either = [&](std::string_view key, std::string_view other) {
    return state.find(key).defined() ? state.find(key) : state.find(other);
  };
  return {state.step, either(kFirst, kFirstCodes), either(kSecond, kSecondCodes),
          either(kRemainder, kMaster), state.find(kScales)};
}

void Adam::load_state(const at::Tensor& weight, const AdamState& state) {
  if (!core().has(weight)) {
    core().add({{{weight}, detail::make_adam_rule({}, moments_dtype_)}});
    core().add(update_groups());
  }
  const bool coded = state.moment_scales.defined();
  const auto named = [](std::string_view key, const at::Tensor& tensor) {
    return NamedTensor{std::string(key), tensor};
  };
  core().load_state(weight,
                    {state.step,
                     {named(coded ? kFirstCodes : kFirst, state.exp_avg),
                      named(coded ? kSecondCodes : kSecond, state.exp_avg_sq),
                      named(kScales, state.moment_scales), named(kRemainder, state.extra),
                      named(kMaster, state.extra)}},
                    detail::DeferredUpdates::Source::Saved);
}

AdamProgress Adam::progress() const {
  const detail::Progress progress = core().progress();
  return {progress.loss_scale, progress.finite_steps, progress.skipped_steps};
}

void Adam::load_progress(const AdamProgress& progress) {
  core().load_progress({progress.loss_scale, progress.finite_steps, progress.skipped_steps});
}

}  // namespace twinmem::optim
