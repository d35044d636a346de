#include <algorithm>

#include <ATen/ops/empty_strided.h>
#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>

#include <twinmem/runtime/detail/engine/pins.h>
#include <twinmem/runtime/detail/model/flat_buffers.h>
#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/runtime/detail/optim/slot.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {
namespace {

constexpr std::array kParts = {Slot::Extra, Slot::ExpAvg, Slot::ExpAvgSq};
constexpr std::array kSuffixes = {".master", ".exp_avg", ".exp_avg_sq"};

bool same_layout(const at::Tensor& a, const at::Tensor& b) {
  if (a.sizes() != b.sizes()) return false;
  for (std::int64_t i = 0; i < a.dim(); ++i) {
    if (a.numel() > 0 && a.size(i) > 1 && a.stride(i) != b.stride(i)) return false;
  }
  return true;
}

at::Tensor tensor_like(c10::Storage storage, c10::ScalarType type, const at::Tensor& layout) {
  const at::Tensor tensor = bytes_of(storage, 0, 0);
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_storage_and_dtype(std::move(storage), c10::scalarTypeToTypeMeta(type));
  impl.set_sizes_and_strides(layout.sizes(), layout.strides(), 0);
  return tensor;
}

/// The elements of a dense tensor of 16-bit values, in the order of memory.
at::Tensor raw_words(const at::Tensor& tensor) {
  const std::int64_t begin = 2 * tensor.storage_offset();
  return bytes_of(tensor.storage(), begin, begin + 2 * tensor.numel()).view(at::kShort);
}

Pins pinned(std::initializer_list<std::pair<at::Tensor, Access>> uses) {
  Pins pins;
  for (const auto& [tensor, access] : uses) pins.add(tensor, access);
  pins.acquire();
  return pins;
}

}  // namespace

Format format_of(c10::ScalarType type) {
  if (type == c10::kBFloat16) return Format::Bf16;
  return type == c10::kHalf ? Format::Fp16 : Format::Fp32;
}

at::Tensor raw_alias(const at::Tensor& tensor) {
  return tensor_on(tensor.storage(), tensor, tensor.storage_offset() * tensor.element_size());
}

Engine* Slot::engine() const {
  const Block* block = block_of(values());
  Engine* engine = block != nullptr ? &engine_of(*block) : engine_.lock().get();
  return engine != nullptr && engine->runtime != nullptr ? engine : nullptr;
}

std::string Slot::name() const {
  Engine* owner = engine();
  const std::string name = owner != nullptr ? owner->runtime->data().name_of(weight_) : "";
  return name.empty() ? text("parameter ", index_) : name;
}

void Slot::check() const {
  const auto refuse = [&](const auto&... cause) {
    fail<InvalidArgumentError>("twinmem's Adam cannot update ", name(), ": ", cause...);
  };
  const c10::ScalarType type = weight_.scalar_type();
  if (type != c10::kFloat && format_of(type) == Format::Fp32) {
    refuse("it is of type ", c10::toString(type),
           ". Use float32, bfloat16 or float16, or a stock optimizer");
  }
  check_dense(weight_, "twinmem's Adam");
  if (!weight_.is_non_overlapping_and_dense()) refuse("it has gaps in memory. Make it contiguous");
  if (weight_.grad().layout() != c10::kStrided)
    refuse("its gradient is sparse. Use torch.optim.SparseAdam for it");
  check_dense(weight_.grad(), "twinmem's Adam");
  for (const at::Tensor& other : {weight_.grad(), state_[ExpAvg]}) {
    if (!other.defined() || other.sizes() == weight_.sizes()) continue;
    refuse("its shape is [", absl::StrJoin(weight_.sizes(), ", "),
           "], but its gradient or state has [", absl::StrJoin(other.sizes(), ", "),
           "]. Make a new optimizer after resizing a parameter");
  }
}

void Slot::bind(Engine* fallback) {
  const Block* block = block_of(weight_);
  Engine* owner = block != nullptr ? &engine_of(*block) : engine();
  if (owner == nullptr) owner = fallback;
  if (owner == nullptr || owner->runtime == nullptr || weight_.numel() == 0) {
    conform_state();
    follow_version();
    return;
  }
  engine_ = owner->weak_from_this();
  if (block == nullptr || (weight_.grad().defined() && block_of(weight_.grad()) == nullptr)) {
    owner->runtime->take_weights({weight_});
  }
  const bool comparable = values().dtype() == weight_.dtype() && same_layout(values(), weight_);
  if (!comparable) {
    values_before_.reset();
    state_[Extra].reset();
  } else if (!values().is_alias_of(weight_) ||
             values().storage_offset() != weight_.storage_offset()) {
    before_outside_write();
  }
  // An alias of ours would keep a part of a flat buffer from ever being cut loose.
  const bool left_alone =
      block_of(weight_) == nullptr && weight_.device() == owner->backend().torch_device();
  values_ = left_alone ? at::Tensor() : raw_alias(weight_);
  conform_state();
  if (std::exchange(left_alone_, left_alone) || left_alone) follow_version();
}

void Slot::follow_version() {
  if (std::exchange(version_, weight_._version()) != weight_._version() &&
      dtype_of(Extra) == c10::kShort && state_[Extra].defined()) {
    state_[Extra].zero_();
  }
}

void Slot::unbind() {
  pending.reset();
  engine_.reset();
  values_.reset();
  values_before_.reset();
  version_ = weight_._version();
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
  if (Engine* owner = engine())
    owner->runtime->data().take(copy, name() + ".grad", TensorKind::Gradient);
  return raw_alias(copy);
}

void Slot::count_write() {
  weight_.unsafeGetTensorImpl()->bump_version();
  version_ = weight_._version();
}

std::optional<c10::ScalarType> Slot::dtype_of(Part part) const {
  if (part != Extra) return moments_dtype_;
  const Format format = format_of(values().scalar_type());
  if (format == Format::Fp32) return std::nullopt;
  return format == Format::Bf16 ? c10::kShort : c10::kFloat;
}

std::int64_t Slot::state_bytes_per_element() const {
  std::size_t bytes = 0;
  for (const Part part : kParts) {
    if (const auto type = dtype_of(part)) bytes += c10::elementSize(*type);
  }
  return static_cast<std::int64_t>(bytes);
}

at::Tensor Slot::make_part(Part part, Place place) {
  const at::Tensor& like = values();
  const c10::ScalarType type = dtype_of(part).value();
  Engine* owner = engine();
  if (owner == nullptr || like.numel() == 0) {
    return at::empty_strided(like.sizes(), like.strides(), like.options().dtype(type)).zero_();
  }
  const std::string label = name() + kSuffixes.at(part);
  const std::int64_t bytes = like.numel() * static_cast<std::int64_t>(c10::elementSize(type));
  at::Tensor zeros =
      tensor_like(owner->make_zeros(label, TensorKind::OptimizerState, bytes, place), type, like);
  owner->runtime->data().take(zeros, label, TensorKind::OptimizerState);
  return zeros;
}

void Slot::make_state(Place place) {
  for (const Part part : kParts) {
    if (!state_.at(part).defined() && dtype_of(part)) state_.at(part) = make_part(part, place);
  }
}

void Slot::drop_state() {
  state_ = {};
  values_before_.reset();
}

void Slot::conform_state() {
  if (state_[Extra].defined() && state_[Extra].scalar_type() != dtype_of(Extra))
    state_[Extra].reset();
  Engine* owner = engine();
  for (const Part part : kParts) {
    at::Tensor& tensor = state_.at(part);
    if (!tensor.defined()) continue;
    const bool placed =
        owner == nullptr || tensor.numel() == 0 || owner->runtime->data().holds(tensor);
    if (placed && same_layout(tensor, values()) && tensor.device() == values().device()) continue;
    tensor = make_part(part, Place::Device).copy_(tensor);
  }
}

void Slot::before_outside_write() {
  Engine* owner = engine();
  if (owner == nullptr || values_before_.defined() || !state_[Extra].defined() ||
      dtype_of(Extra) != c10::kShort) {
    return;
  }
  const Pins pins = pinned({{values(), Access::Read}});
  const at::Tensor copy =
      tensor_like(owner->make_pinned(name() + ".before", TensorKind::Other, 2 * values().numel()),
                  c10::kShort, values());
  const absl::Cleanup unpin = [&] { owner->unpin(block_of(copy)->id()); };
  raw_words(copy).copy_(raw_words(values()));
  values_before_ = copy;
}

void Slot::reconcile() {
  if (!values_before_.defined()) return;
  // Two tensors at a time, so that this fits wherever a weight and its gradient do.
  if (values_before_.scalar_type() == c10::kShort) {
    const Pins pins = pinned({{values_before_, Access::Write}, {values(), Access::Read}});
    raw_words(values_before_).eq_(raw_words(values()));
    // Another type marks it as compared, should the second half fail.
    values_before_ = values_before_.view(c10::kUInt16);
  }
  const Pins pins = pinned({{values_before_, Access::Read}, {state_[Extra], Access::Write}});
  raw_words(state_[Extra]).mul_(raw_words(values_before_));
  values_before_.reset();
}

bool Slot::unguarded() const {
  const auto loose = [](const at::Tensor& tensor) {
    const Block* block = block_of(tensor);
    return block == nullptr || block->exposed ||
           engine_of(*block).residency().entry(block->id()).pins > 0;
  };
  if (engine() == nullptr || loose(values_) || loose(pending->gradient)) return true;
  if (!block_of(values())->aliases_announced && holder_count(values()) > 2) return true;
  return std::any_of(state_.begin(), state_.end(), [&](const at::Tensor& tensor) {
    return tensor.defined() && (loose(tensor) || holder_count(tensor) > 1);
  });
}

}  // namespace twinmem::detail
