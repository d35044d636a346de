// The part of DeferredUpdates that shows and takes in its state.
#include <algorithm>

#include <absl/strings/str_join.h>

#include <twinmem/runtime/detail/model/open_runtimes.h>
#include <twinmem/runtime/detail/optim/deferred_updates.h>

namespace twinmem::detail {
namespace {

bool is_moment(const StatePart& part) {
  return part.role == StatePart::Role::Moment;
}

/// Returns whether `state` has the moments. It throws if it has only some, or other shapes.
bool check_given(const Slot& slot, const WeightState& state) {
  std::vector<std::string> moments;
  std::size_t given_moments = 0;
  for (const StatePart& part : slot.rule()->parts(slot.weight().scalar_type())) {
    const at::Tensor given = state.find(part.key);
    if (is_moment(part)) moments.emplace_back(part.key);
    if (!given.defined()) continue;
    given_moments += is_moment(part) ? 1 : 0;
    const std::vector<std::int64_t> shape = shape_of(part, slot.weight().sizes());
    if (given.sizes() == shape) continue;
    fail<InvalidArgumentError>("the state for ", slot.name(), " has the shape [",
                               absl::StrJoin(given.sizes(), ", "), "], not [",
                               absl::StrJoin(shape, ", "), "]");
  }
  if (given_moments > 0 && given_moments < moments.size()) {
    fail<InvalidArgumentError>("the state of ", slot.name(), " needs ",
                               moments.size() == 2 ? "both " : "", absl::StrJoin(moments, " and "));
  }
  return given_moments > 0;
}

}  // namespace

at::Tensor WeightState::find(std::string_view key) const {
  const auto found = std::ranges::find(parts, key, &NamedTensor::name);
  return found != parts.end() ? found->tensor : at::Tensor();
}

at::Tensor DeferredUpdates::scale_loss(const at::Tensor& loss) {
  at::Tensor scale;
  {
    const Busy busy(*this);
    if (!members_.empty()) control_.fit(members_.front().weight().device(), std::ssize(members_));
    scale = control_.loss_scale();
  }
  return loss.mul(scale.to(loss.device()));
}

at::Tensor DeferredUpdates::last_norm() const {
  const Lock lock;
  return last_norm_;
}

double DeferredUpdates::cpu_share() const {
  const Lock lock;
  return cpu_share_.share();
}

bool DeferredUpdates::tuning() const {
  const Lock lock;
  return cpu_share_.tuning();
}

bool DeferredUpdates::has(const at::Tensor& weight) const {
  const Lock lock;
  return find(weight) != nullptr;
}

DeferredUpdates::Member& DeferredUpdates::member_of(const at::Tensor& weight) {
  Member* member = find(weight);
  if (member == nullptr) fail<InvalidArgumentError>("the tensor is no parameter of this optimizer");
  return *member;
}

StateParts DeferredUpdates::parts(const at::Tensor& weight) {
  const Lock lock;
  return member_of(weight).rule()->parts(weight.scalar_type());
}

WeightState DeferredUpdates::state(const at::Tensor& weight) {
  const Busy busy(*this);
  Member* member = find(weight);
  if (member == nullptr) return {};
  run(*member);
  if (!member->has_state()) return {};
  // Outside a step, a sharded parameter shows other memory than the share that is updated.
  if (!distribution_of(weight) && member->values().numel() > 0 && member->state_fits()) {
    bind(*member);
  }
  member->reconcile();
  WeightState state{control_.step(member->index())};
  for (const bool moments : {true, false}) {
    for (const auto& [part, tensor] : member->state()) {
      if (is_moment(part) != moments) continue;
      state.parts.push_back({std::string(part.key), tensor.variable_data()});
    }
  }
  return state;
}

void DeferredUpdates::reconcile() {
  const Busy busy(*this);
  for (Member& member : members_) {
    if (member.pending || !member.has_state()) continue;
    const at::Tensor& weight = member.weight();
    const bool assigned = storage_key(weight) != storage_key(member.values());
    if (assigned && !distribution_of(weight) && member.state_fits()) bind(member);
    member.reconcile();
  }
}

void DeferredUpdates::make_state(const at::Tensor& weight) {
  const Busy busy(*this);
  Member& member = member_of(weight);
  run(member);
  if (!member.state_fits()) member.drop_state();
  bind(member);
  member.reconcile();
  member.make_state(Place::Device);
  watch_state(member);
}

void DeferredUpdates::load_state(const at::Tensor& weight, const WeightState& state,
                                 Source source) {
  require_not_negative("step", static_cast<double>(state.step));
  const Busy busy(*this);
  Member& member = member_of(weight);
  const bool has_moments = check_given(member, state);
  run(member);
  if (!has_moments) {
    member.drop_state();
    if (control_.step(member.index()) != 0) control_.set_step(member.index(), 0);
    return;
  }
  if (source == Source::Saved) member.accept_weight();
  make_state(weight);
  for (const auto& [part, own] : member.state()) {
    const at::Tensor given = state.find(part.key);
    // A stock optimizer has no master, and spoils one that passes through it by casting it.
    if (!is_moment(part) && (!given.defined() || given.dtype() != own.dtype())) {
      own.zero_();
    } else if (!own.is_set_to(given)) {
      own.copy_(own.is_alias_of(given) ? given.clone() : given);
    }
  }
  control_.set_step(member.index(), state.step);
}

std::shared_ptr<void> DeferredUpdates::keep_masters() {
  settle();
  const Lock lock;
  reconcile();
  ++masters_kept_;
  return {nullptr, [self = shared_from_this()](void* /*nothing*/) {
            const Lock lock;
            --self->masters_kept_;
            for (Member& member : self->members_) member.accept_weight();
          }};
}

Progress DeferredUpdates::progress() const {
  const Lock lock;
  const Verdict verdict = control_.read();
  return {verdict.loss_scale, verdict.finite_steps, verdict.skipped_steps};
}

void DeferredUpdates::load_progress(const Progress& progress) {
  require_loss_scale(progress.loss_scale);
  settle();
  const Busy busy(*this);
  control_.write({.skipped_steps = progress.skipped_steps,
                  .finite_steps = progress.finite_steps,
                  .loss_scale = static_cast<float>(progress.loss_scale)});
}

}  // namespace twinmem::detail
