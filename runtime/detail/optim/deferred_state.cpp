// The part of DeferredUpdates that shows and takes in its state.
#include <array>

#include <absl/strings/str_join.h>

#include <twinmem/runtime/detail/engine/pins.h>
#include <twinmem/runtime/detail/optim/deferred_updates.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem::detail {

at::Tensor DeferredUpdates::loss_scale() {
  const Busy busy(*this);
  if (!members_.empty()) control_.fit(members_.front().weight().device(), std::ssize(members_));
  return control_.loss_scale();
}

at::Tensor DeferredUpdates::last_norm() const {
  const Lock lock;
  return last_norm_;
}

double DeferredUpdates::cpu_share() const {
  const Lock lock;
  return options_.cpu_share.value_or(tuner_.search().share());
}

bool DeferredUpdates::tuning() const {
  const Lock lock;
  return !options_.cpu_share && !tuner_.search().finished();
}

optim::AdamState DeferredUpdates::state(const at::Tensor& weight) {
  const Busy busy(*this);
  Member& member = member_for(weight);
  run(member);
  if (!member.state()[Slot::ExpAvg].defined()) return {};
  const Block* block = block_of(member.values());
  // Outside a step, a sharded parameter shows other memory than the share that is updated.
  if ((block == nullptr || !block->aliases_announced) && member.values().numel() > 0 &&
      member.state()[Slot::ExpAvg].sizes() == weight.sizes()) {
    bind(member);
  }
  member.reconcile();
  const auto alias = [&](Slot::Part part) {
    const at::Tensor& tensor = member.state().at(part);
    return tensor.defined() ? at::Tensor(tensor.variable_data()) : at::Tensor();
  };
  return {control_.step(member.index()), alias(Slot::ExpAvg), alias(Slot::ExpAvgSq),
          alias(Slot::Extra)};
}

void DeferredUpdates::make_state(const at::Tensor& weight) {
  const Busy busy(*this);
  Member& member = member_for(weight);
  run(member);
  bind(member);
  member.reconcile();
  member.make_state(Place::Device);
  watch_state(member);
}

void DeferredUpdates::load_state(const at::Tensor& weight, const optim::AdamState& state) {
  const Busy busy(*this);
  Member& member = member_for(weight);
  const std::array given = {state.extra, state.exp_avg, state.exp_avg_sq};
  if (state.exp_avg.defined() != state.exp_avg_sq.defined()) {
    fail<InvalidArgumentError>("the state of ", member.name(),
                               " needs both exp_avg and exp_avg_sq");
  }
  for (const at::Tensor& tensor : given) {
    if (!tensor.defined() || tensor.sizes() == weight.sizes()) continue;
    fail<InvalidArgumentError>("the state for ", member.name(), " has the shape [",
                               absl::StrJoin(tensor.sizes(), ", "), "], not [",
                               absl::StrJoin(weight.sizes(), ", "), "]");
  }
  run(member);
  if (!state.exp_avg.defined()) {
    member.drop_state();
    if (control_.step(member.index()) != 0) control_.set_step(member.index(), 0);
    return;
  }
  if (const at::Tensor& old = member.state()[Slot::ExpAvg];
      old.defined() && old.sizes() != weight.sizes()) {
    member.drop_state();
  }
  make_state(weight);
  for (std::size_t part = 0; part < given.size(); ++part) {
    const at::Tensor& own = member.state().at(part);
    if (!own.defined()) continue;
    // A stock optimizer has no extra part, and spoils one that passes through it by a cast.
    if (part == Slot::Extra && (!state.extra.defined() || state.extra.dtype() != own.dtype())) {
      own.zero_();
    } else if (!own.is_set_to(given.at(part))) {
      own.copy_(own.is_alias_of(given.at(part)) ? given.at(part).clone() : given.at(part));
    }
  }
  control_.set_step(member.index(), state.step);
}

optim::AdamProgress DeferredUpdates::progress() const {
  const Lock lock;
  const Verdict verdict = control_.read();
  return {verdict.loss_scale, verdict.finite_steps, verdict.skipped_steps};
}

void DeferredUpdates::load_progress(const optim::AdamProgress& progress) {
  settle();
  const Busy busy(*this);
  control_.write({.skipped_steps = progress.skipped_steps,
                  .finite_steps = progress.finite_steps,
                  .loss_scale = static_cast<float>(progress.loss_scale)});
}

}  // namespace twinmem::detail
