// The part of DeferredUpdates that shows and takes in its state.
#include <algorithm>

#include <absl/strings/str_join.h>

#include <twinmem/runtime/detail/model/open_runtimes.h>
#include <twinmem/runtime/detail/optim/deferred_updates.h>

namespace twinmem::detail {
namespace {

bool has_moment_of(const StateParts& form, const WeightState& state) {
  return std::ranges::any_of(form, [&](const StatePart& part) {
    return part.is_moment() && state.find(part.key).defined();
  });
}

/// A share that starts or ends inside a block has that block's item too.
std::vector<std::int64_t> given_shape(const Slot& slot, const StatePart& part) {
  const std::int64_t elements = slot.weight().numel();
  if (part.elements_per_item == 1 || elements == 0) return shape_of(part, slot.weight().sizes());
  return {part.items(slot.share_begin() % part.elements_per_item + elements)};
}

/// The parts of `state`, or none if it has no moments. It throws if it has only some of them, or
/// other shapes.
std::vector<StateTensor> given_parts(const Slot& slot, const WeightState& state) {
  const std::vector<StateParts> forms = slot.rule()->forms(slot.weight().scalar_type());
  const auto form = std::ranges::find_if(
      forms, [&](const StateParts& each) { return has_moment_of(each, state); });
  std::vector<StateTensor> parts;
  if (form == forms.end()) return parts;
  std::vector<std::string> moments;
  bool complete = true;
  for (const StatePart& part : *form) {
    const at::Tensor given = state.find(part.key);
    if (part.is_moment()) moments.emplace_back(part.key);
    complete = complete && (given.defined() || !part.is_moment());
    if (!given.defined()) continue;
    if (given.layout() != c10::kStrided || given.key_set().has(c10::DispatchKey::Python)) {
      fail<InvalidArgumentError>("the ", part.key, " of ", slot.name(),
                                 " must be a plain, dense tensor");
    }
    if (const auto shape = given_shape(slot, part); given.sizes() != shape) {
      fail<InvalidArgumentError>("the state for ", slot.name(), " has the shape [",
                                 absl::StrJoin(given.sizes(), ", "), "], not [",
                                 absl::StrJoin(shape, ", "), "]");
    }
    if (part.is_moment() && !c10::isFloatingType(part.dtype) && given.dtype() != part.dtype) {
      fail<InvalidArgumentError>("the ", part.key, " of ", slot.name(), " have been cast from ",
                                 c10::toString(part.dtype), " to ",
                                 c10::toString(given.scalar_type()), ", which spoils them");
    }
    parts.push_back({part, given});
  }
  if (!complete) {
    fail<InvalidArgumentError>("the state of ", slot.name(), " needs ",
                               moments.size() == 2 ? "both " : "", absl::StrJoin(moments, " and "));
  }
  return parts;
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

std::vector<StateParts> DeferredUpdates::forms(const at::Tensor& weight) {
  const Lock lock;
  return member_of(weight).rule()->forms(weight.scalar_type());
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
      if (part.is_moment() != moments) continue;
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

void DeferredUpdates::accept_weight(const at::Tensor& weight) {
  const Busy busy(*this);
  member_of(weight).accept_weight();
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

void DeferredUpdates::check_state(const at::Tensor& weight, const WeightState& state) {
  const Lock lock;
  given_parts(member_of(weight), state);
}

void DeferredUpdates::load_state(const at::Tensor& weight, const WeightState& state,
                                 Source source) {
  require_not_negative("step", static_cast<double>(state.step));
  const Busy busy(*this);
  Member& member = member_of(weight);
  const std::vector<StateTensor> parts = given_parts(member, state);
  run(member);
  if (parts.empty()) {
    member.drop_state();
    if (control_.step(member.index()) != 0) control_.set_step(member.index(), 0);
    return;
  }
  if (source == Source::Saved) member.accept_weight();
  make_state(weight);
  const StateSource source_form = StateSource::of(parts, member.share_begin());
  std::vector<StateTensor> to_convert;
  for (const auto& [part, own] : member.state()) {
    const at::Tensor given =
        source_form.find(part.key) != nullptr ? state.find(part.key) : at::Tensor();
    if (!given.defined() || (!part.is_moment() && given.dtype() != own.dtype())) {
      to_convert.push_back({part, own});
    } else if (!own.is_set_to(given)) {
      own.copy_(own.is_alias_of(given) ? given.clone() : given);
    }
  }
  fill_state(source_form, to_convert, member.values(), member.share_begin());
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
