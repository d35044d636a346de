#include <cmath>

#include <twinmem/runtime/adam.h>
#include <twinmem/runtime/detail/optim/deferred_updates.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem::optim {
namespace {

void require(bool holds, const char* name, double value, const char* range) {
  if (!holds) detail::fail<InvalidArgumentError>(name, " is ", value, ", but must be ", range);
}

void require_size(const char* name, double value) {
  require(std::isfinite(value) && value >= 0, name, value, "zero or more");
}

void require_loss_scale(double value) {
  require(value >= 0x1p-24 && value <= 0x1p100, "loss_scale", value, "between 2^-24 and 2^100");
}

AdamOptions checked(AdamOptions options) {
  const double norm = options.max_grad_norm.value_or(1);
  require(norm > 0, "max_grad_norm", norm, "above zero");
  require_loss_scale(options.loss_scale);
  require_size("loss_scale_growth_interval",
               static_cast<double>(options.loss_scale_growth_interval));
  const double share = options.cpu_share.value_or(0);
  require(share >= 0 && share <= 1, "cpu_share", share, "in [0, 1]");
  if (options.moments_dtype != c10::kFloat && options.moments_dtype != c10::kBFloat16) {
    detail::fail<InvalidArgumentError>("moments_dtype is float32 or bfloat16, not ",
                                       c10::toString(options.moments_dtype));
  }
  return options;
}

std::vector<detail::UpdateGroup> checked(const std::vector<ParamGroup>& groups,
                                         bool usually_decoupled) {
  std::vector<detail::UpdateGroup> captured;
  for (const ParamGroup& group : groups) {
    const bool decoupled = group.decoupled_weight_decay.value_or(usually_decoupled);
    const double decay = group.weight_decay.value_or(decoupled ? 0.01 : 0);
    require_size("lr", group.lr);
    require_size("eps", group.eps);
    require_size("weight_decay", decay);
    for (const double beta : {group.betas.first, group.betas.second}) {
      require(beta >= 0 && beta < 1, "a beta", beta, "in [0, 1)");
    }
    captured.push_back({group.params,
                        {group.lr, group.betas.first, group.betas.second, group.eps, decay,
                         decoupled, group.maximize}});
  }
  return captured;
}

}  // namespace

Adam::Adam(std::vector<ParamGroup> groups, AdamOptions options, bool decoupled)
    : groups_(std::move(groups)),
      decoupled_(decoupled),
      core_(detail::DeferredUpdates::create(checked(std::move(options)))) {
  for (const detail::UpdateGroup& group : checked(groups_, decoupled_)) core_->add(group.weights);
}

Adam::~Adam() {
  if (detail::in_forked_child()) return;
  // An optimizer can be collected in the middle of another operation.
  detail::Lock::run_when_idle([core = core_] { core->settle(); });
}

void Adam::step(const at::Tensor& gradient_scale) {
  core_->step(checked(groups_, decoupled_), gradient_scale);
}

void Adam::zero_grad() {
  for (ParamGroup& group : groups_) {
    for (const at::Tensor& weight : group.params) weight.mutable_grad().reset();
  }
}

void Adam::flush() {
  core_->settle();
}

at::Tensor Adam::scale_loss(const at::Tensor& loss) const {
  return loss.mul(core_->loss_scale().to(loss.device()));
}

at::Tensor Adam::last_grad_norm() const {
  return core_->last_norm();
}

double Adam::cpu_share() const {
  return core_->cpu_share();
}

AdamState Adam::state(const at::Tensor& weight) {
  return core_->state(weight);
}

void Adam::load_state(const at::Tensor& weight, const AdamState& state) {
  require_size("step", static_cast<double>(state.step));
  core_->load_state(weight, state);
}

AdamProgress Adam::progress() const {
  return core_->progress();
}

void Adam::load_progress(const AdamProgress& progress) {
  require_loss_scale(progress.loss_scale);
  core_->load_progress(progress);
}

}  // namespace twinmem::optim
