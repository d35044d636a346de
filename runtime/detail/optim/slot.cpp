#include <algorithm>

#include <ATen/ops/empty_strided.h>
#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>
#include <c10/util/accumulate.h>

#include <twinmem/runtime/detail/checkpoint/streaming.h>
#include <twinmem/runtime/detail/model/open_runtimes.h>
#include <twinmem/runtime/detail/optim/kernels/launch.h>
#include <twinmem/runtime/detail/optim/slot.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {
namespace {

using Role = StatePart::Role;

bool same_layout(const at::Tensor& a, const at::Tensor& b) {
  if (a.sizes() != b.sizes()) return false;
  for (std::int64_t i = 0; i < a.dim(); ++i) {
    if (a.numel() > 0 && a.size(i) > 1 && a.stride(i) != b.stride(i)) return false;
  }
  return true;
}

/// The elements of a dense tensor in the order of memory, read as `type`. Ops on them are no uses.
at::Tensor raw_elements(const at::Tensor& tensor, c10::ScalarType type) {
  const std::int64_t begin = tensor.storage_offset() * tensor.element_size();
  return bytes_of(tensor.storage(), begin, begin + tensor.numel() * tensor.element_size())
      .view(type);
}

Pins pinned(std::initializer_list<std::pair<at::Tensor, Access>> uses) {
  Pins pins;
  for (const auto& [tensor, access] : uses) pins.add(tensor, access);
  pins.acquire();
  return pins;
}

/// A flat mask of 16-bit ones and zeros, read as another integer type without a copy.
at::Tensor mask_as(const at::Tensor& mask, const at::Tensor& like) {
  return mask.view(like.scalar_type()).slice(0, 0, std::nullopt, 2 / like.element_size());
}

/// `Slot::reconcile` for when no tensor can be brought to the device.
void reconcile_on_cpu(const at::Tensor& before, const at::Tensor& values,
                      const at::Tensor& remainder) {
  if (!remainder.defined()) return;
  const at::Tensor mask = copy_out(before).view(at::kShort);
  if (before.scalar_type() == c10::kShort) mask.eq_(copy_out(values).view(at::kShort));
  copy_in(remainder, copy_out(remainder).mul_(mask_as(mask, remainder)));
}

bool among(const StateParts& parts, const StatePart& part) {
  return std::find(parts.begin(), parts.end(), part) != parts.end();
}

}  // namespace

std::vector<std::int64_t> shape_of(const StatePart& part, c10::IntArrayRef sizes) {
  if (part.elements_per_item == 1) return sizes.vec();
  return {part.items(c10::multiply_integers(sizes))};
}

RuntimeCore* Slot::runtime() const {
  if (locate(values())) return runtime_of(values());
  const auto last = runtime_.lock();
  return last && std::ranges::count(open_runtimes(), last.get()) > 0 ? last.get() : nullptr;
}

std::string Slot::name() const {
  RuntimeCore* owner = runtime();
  const std::string name = owner != nullptr ? owner->data().name_of(weight_) : "";
  return name.empty() ? text("parameter ", index_) : name;
}

void Slot::check(const UpdateRule& rule) const {
  const auto refuse = [&](const auto&... cause) {
    fail<InvalidArgumentError>("twinmem's optimizer cannot update ", name(), ": ", cause...);
  };
  const c10::ScalarType type = weight_.scalar_type();
  if (type != c10::kFloat && format_of(type) == Format::Fp32) {
    refuse("it is of type ", c10::toString(type),
           ". Use float32, bfloat16 or float16, or a stock optimizer");
  }
  check_dense(weight_, "twinmem's optimizer");
  if (!weight_.is_non_overlapping_and_dense()) refuse("it has gaps in memory. Make it contiguous");
  if (weight_.grad().layout() != c10::kStrided)
    refuse("its gradient is sparse. Use torch.optim.SparseAdam for it");
  check_dense(weight_.grad(), "twinmem's optimizer");
  const auto refuse_shape = [&](const at::Tensor& other) {
    refuse("its shape is [", absl::StrJoin(weight_.sizes(), ", "),
           "], but its gradient or state has [", absl::StrJoin(other.sizes(), ", "),
           "]. Make a new optimizer after resizing a parameter");
  };
  if (weight_.grad().sizes() != weight_.sizes()) refuse_shape(weight_.grad());
  const std::vector<StateParts> forms = rule.forms(type);
  for (const auto& each : state_) {
    const auto& [part, tensor] = each;
    if (!part.is_moment()) continue;
    if (std::ranges::none_of(forms, [&](const StateParts& form) { return among(form, each.part); }))
      refuse("its group's rule does not keep the ", part.key, " that it has");
    if (tensor.sizes() != shape_of(part, weight_.sizes())) refuse_shape(tensor);
  }
}

std::optional<Share> Slot::share() const {
  if (local_shard_) return local_shard_->share;
  const std::shared_ptr<Distribution> ranks = distribution_of(weight_);
  return ranks ? ranks->share_of(weight_) : std::nullopt;
}

void Slot::set_local_shard(LocalShard shard) {
  local_shard_ = std::move(shard);
  set_rule(group_rule_);
}

std::shared_ptr<const UpdateRule> Slot::chosen_rule() const {
  const std::optional<Share> share = this->share();
  if (!share) return rule_for(group_rule_, weight_.numel(), weight_.is_contiguous());
  return rule_for(group_rule_, c10::multiply_integers(share->whole_shape),
                  share->granule % group_rule_->granule() == 0);
}

void Slot::set_rule(std::shared_ptr<const UpdateRule> rule) {
  group_rule_ = std::move(rule);
  if (!pending && state_.empty()) rule_ = chosen_rule();
}

bool Slot::cut_inside_granules() const {
  const std::optional<Share> share = rule_ != group_rule_ ? this->share() : std::nullopt;
  return share && !group_rule_->stand_in(c10::multiply_integers(share->whole_shape), true);
}

std::int64_t Slot::share_begin() const {
  return share().value_or(Share{}).begin;
}

void Slot::bind(RuntimeCore* fallback, bool stepping) {
  RuntimeCore* owner = locate(weight_) ? runtime_of(weight_) : runtime();
  if (owner == nullptr) owner = fallback;
  if (owner == nullptr || weight_.numel() == 0) {
    conform_state();
    follow_version();
    return;
  }
  // No runtime has seen the writes up to now.
  if (!values_.defined() && !distribution_of(weight_)) follow_version();
  runtime_ = owner->weak_from_this();
  if (!locate(weight_) ||
      (stepping && owner->trains_here() && weight_.grad().defined() && !locate(weight_.grad()))) {
    owner->take_weights({weight_});
  }
  const bool comparable = values().dtype() == weight_.dtype() && same_layout(values(), weight_);
  if (!comparable) {
    values_before_.reset();
    std::erase_if(state_, [](const StateTensor& each) { return !each.part.is_moment(); });
  } else if (!values().is_alias_of(weight_) ||
             values().storage_offset() != weight_.storage_offset()) {
    before_outside_write();
  }
  // A view of a shared buffer gets its own storage only once nothing else refers to the buffer. An
  // alias of ours would prevent that for good.
  const bool left_alone =
      !locate(weight_) && weight_.device() == owner->engine().backend().torch_device();
  values_ = left_alone ? at::Tensor() : raw_alias(weight_);
  conform_state();
  if (left_alone) follow_version();
}

/// For a weight that is not managed, the version tells that someone wrote it but not where. So the
/// whole remainder is cleared.
void Slot::follow_version() {
  const bool written = std::exchange(version_, version_of(weight_)) != version_of(weight_);
  if (const at::Tensor low_bits = remainder(); written && low_bits.defined()) low_bits.zero_();
}

void Slot::unbind() {
  pending.reset();
  runtime_.reset();
  values_.reset();
  values_before_.reset();
  version_ = version_of(weight_);
}

at::Tensor Slot::gradient() {
  const at::Tensor& given = weight_.grad();
  const bool usable_type = given.dtype() == weight_.dtype() || given.scalar_type() == c10::kFloat;
  if (usable_type && same_layout(given, weight_) && given.device() == weight_.device() &&
      !given.is_neg()) {
    return raw_alias(given);
  }
  const at::Tensor copy =
      at::empty_strided(weight_.sizes(), weight_.strides(),
                        weight_.options().dtype(usable_type ? given.scalar_type() : c10::kFloat));
  copy.copy_(given);
  if (RuntimeCore* owner = runtime()) {
    owner->data().take(copy, name() + ".grad", TensorKind::Gradient);
  }
  return raw_alias(copy);
}

void Slot::count_write() {
  detail::count_write(weight_);
  version_ = version_of(weight_);
}

bool Slot::has_state() const {
  return !state_.empty() && std::ranges::all_of(parts(), [&](const StatePart& part) {
    return !part.is_moment() || std::ranges::count(state_, part, &StateTensor::part) > 0;
  });
}

bool Slot::state_fits() const {
  return std::ranges::all_of(state_, [&](const StateTensor& each) {
    return !each.part.is_moment() || each.tensor.sizes() == shape_of(each.part, weight_.sizes());
  });
}

at::Tensor Slot::remainder() const {
  for (const auto& [part, tensor] : state_) {
    if (part.role == Role::Remainder) return tensor;
  }
  return {};
}

at::Tensor Slot::make_part(const StatePart& part, Place place) {
  const at::Tensor& like = values();
  const std::vector<std::int64_t> sizes = shape_of(part, like.sizes());
  const auto strides =
      part.elements_per_item == 1 ? like.strides().vec() : std::vector<std::int64_t>{1};
  RuntimeCore* owner = runtime();
  if (owner == nullptr || like.numel() == 0) {
    return at::empty_strided(sizes, strides, like.options().dtype(part.dtype)).zero_();
  }
  // Saved traces know a remainder as the master too.
  const std::string label = text(name(), ".", part.is_moment() ? part.key : "master");
  at::Tensor zeros = tensor_on(owner->engine().make_zeros(label, TensorKind::OptimizerState,
                                                          part.bytes(like.numel()), place),
                               part.dtype, sizes, strides);
  owner->data().take(zeros, label, TensorKind::OptimizerState);
  return zeros;
}

void Slot::make_state(Place place) {
  const StateParts wanted = parts();
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (i < state_.size() && state_[i].part == wanted[i]) continue;
    StateTensor made{wanted[i], make_part(wanted[i], place)};
    state_.insert(state_.begin() + static_cast<std::ptrdiff_t>(i), std::move(made));
  }
}

void Slot::drop_state() {
  state_.clear();
  values_before_.reset();
}

/// Takes the rule that suits the weight as it is now, and converts the state if that keeps other
/// parts. If memory runs out, all stays as it was.
void Slot::follow_rule() {
  std::shared_ptr<const UpdateRule> rule = chosen_rule();
  const StateParts wanted = rule->parts(values().scalar_type());
  if (has_state() && wanted != parts()) {
    reconcile();
    std::vector<StateTensor> converted;
    for (const StatePart& part : wanted)
      converted.push_back({part, make_part(part, Place::Device)});
    fill_state(StateSource::of(state_, share_begin()), converted, values(), share_begin());
    state_ = std::move(converted);
  }
  rule_ = std::move(rule);
}

/// Gives the state the form, the device, the layout and the runtime that the weight has now.
void Slot::conform_state() {
  follow_rule();
  const StateParts wanted = parts();
  std::erase_if(state_, [&](const StateTensor& each) { return !among(wanted, each.part); });
  RuntimeCore* owner = runtime();
  for (auto& [part, tensor] : state_) {
    const bool placed = owner == nullptr || tensor.numel() == 0 || owner->data().holds(tensor);
    const bool laid_out = part.elements_per_item > 1 || same_layout(tensor, values());
    if (placed && laid_out && tensor.device() == values().device()) continue;
    tensor = make_part(part, Place::Device).copy_(tensor);
  }
}

void Slot::before_outside_write() {
  RuntimeCore* owner = runtime();
  if (owner == nullptr || values_before_.defined() || !remainder().defined()) return;
  Engine& engine = owner->engine();
  const Pins pins = pinned({{values(), Access::Read}});
  const TensorId id = engine.make_pinned(name() + ".before", TensorKind::Other,
                                         static_cast<std::int64_t>(values().nbytes()));
  const absl::Cleanup unpin = [&] { engine.unpin(id); };
  const at::Tensor copy = bytes_of(engine.make_storage(id)).view(at::kShort);
  values_before_ = copy.copy_(raw_elements(values(), at::kShort));
}

void Slot::accept_weight() {
  values_before_.reset();
  version_ = version_of(weight_);
  // An assignment to `.data` is otherwise noticed as a write by the next `bind`.
  const bool comparable = values().dtype() == weight_.dtype() && same_layout(values(), weight_);
  if (values_.defined() && comparable && locate(weight_) && !distribution_of(weight_)) {
    values_ = raw_alias(weight_);
  }
}

void Slot::reconcile() try {
  if (!values_before_.defined()) return;
  // It takes two tensors at a time, so that it fits wherever a weight and its gradient do. First
  // the copy becomes a mask that is 1 where the weight is unchanged.
  if (values_before_.scalar_type() == c10::kShort) {
    const Pins pins = pinned({{values_before_, Access::Write}, {values(), Access::Read}});
    values_before_.eq_(raw_elements(values(), at::kShort));
    // Another type marks it as a mask, in case the second half fails and this is called again.
    values_before_ = values_before_.view(c10::kUInt16);
  }
  if (const at::Tensor low_bits = remainder(); low_bits.defined()) {
    const Pins pins = pinned({{values_before_, Access::Read}, {low_bits, Access::Write}});
    raw_elements(low_bits, low_bits.scalar_type()).mul_(mask_as(values_before_, low_bits));
  }
  values_before_.reset();
} catch (const OutOfMemoryError&) {
  reconcile_on_cpu(values_before_, values(), remainder());
  values_before_.reset();
} catch (const HostMemoryError&) {
  reconcile_on_cpu(values_before_, values(), remainder());
  values_before_.reset();
}

bool Slot::unguarded() const {
  const auto loose = [](const at::Tensor& tensor) {
    const Managed found = locate(tensor);
    return !found || found.engine->exposed(found.id) || found.entry().pins > 0;
  };
  if (runtime() == nullptr || loose(values_) || loose(pending->gradient)) return true;
  // The weight and `values_` are two holders. A sharder keeps a third, but reads it only by ops.
  const int known = 2 + (local_shard_ ? local_shard_->aliases : 0);
  if (std::cmp_greater(holder_count(values()), known) && !distribution_of(weight_)) return true;
  return std::ranges::any_of(state_, [&](const StateTensor& each) {
    return loose(each.tensor) || holder_count(each.tensor) > 1;
  });
}

}  // namespace twinmem::detail
