#include <nlohmann/json.hpp>

#include <twinmem/runtime/adam.h>
#include <twinmem/runtime/detail/optim/deferred_updates.h>
#include <twinmem/runtime/detail/optim/rules/adam.h>

namespace twinmem::optim {
namespace {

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

Adam::Adam(std::vector<ParamGroup> groups, AdamOptions options, bool decoupled)
    : Optimizer(detail::DeferredUpdates::create({options.max_grad_norm, options.loss_scale,
                                                 options.loss_scale_growth_interval,
                                                 options.accumulate_in_fp32, options.cpu_share,
                                                 options.seed, std::move(options.sum_over_ranks)})),
      groups_(std::move(groups)),
      moments_dtype_(options.moments_dtype),
      decoupled_(decoupled) {
  core().add(Adam::update_groups());
}

std::vector<detail::UpdateGroup> Adam::update_groups() const {
  std::vector<detail::UpdateGroup> groups;
  groups.reserve(groups_.size());
  for (const ParamGroup& group : groups_) {
    groups.push_back(
        {group.params, detail::make_adam_rule(settings_of(group, decoupled_), moments_dtype_)});
  }
  return groups;
}

std::string Adam::class_name() const {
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
                        .maximize = saved.at("maximize").get<bool>()};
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
  const at::Tensor remainder = state.find("remainder");
  return {state.step, state.find("exp_avg"), state.find("exp_avg_sq"),
          remainder.defined() ? remainder : state.find("master")};
}

void Adam::load_state(const at::Tensor& weight, const AdamState& state) {
  core().add({{{weight}, detail::make_adam_rule({}, moments_dtype_)}});
  core().load_state(weight,
                    {state.step,
                     {{"exp_avg", state.exp_avg},
                      {"exp_avg_sq", state.exp_avg_sq},
                      {"remainder", state.extra},
                      {"master", state.extra}}},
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
