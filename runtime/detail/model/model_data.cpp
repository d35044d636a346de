#include <algorithm>
#include <utility>

#include <ATen/ops/empty.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <twinmem/runtime/detail/model/model_data.h>
#include <twinmem/runtime/detail/torch/key.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {
namespace {

/// From this size on, PyTorch's CUDA allocator gives a tensor a segment that is worth releasing.
constexpr std::int64_t kLeastSegmentBytes = std::int64_t{1} << 20;

/// Sparse gradients and tensor subclasses have no plain storage to move, so they stay as they are.
bool movable(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == c10::kStrided && !tensor.is_nested() &&
         (tensor.is_cpu() || tensor.is_cuda()) && !tensor.key_set().has(c10::DispatchKey::Python) &&
         tensor.numel() > 0 && tensor.storage().nbytes() > 0;
}

/// Whether C++ code keeps a gradient that is a view, as DistributedDataParallel does with those of
/// its buckets. Its collectives then work on the memory with no op to tell of it.
bool is_bucket_view(const at::Tensor& gradient) {
  return holder_count(gradient) > 1 && cpp_reference_count(gradient) > 1;
}

void point_at(const AliasGroup& aliases, const c10::Storage& storage) {
  for (const NamedTensor* member : aliases.tensors) {
    const at::Tensor& tensor = member->tensor;
    const std::int64_t offset =
        tensor.storage_offset() * tensor.element_size() - aliases.begin_bytes;
    assign_data(tensor, tensor_on(storage, tensor, offset));
  }
}

/// The bytes that the group covers. They are on the meta device if its tensors are.
at::Tensor values_of(const AliasGroup& aliases) {
  const at::Tensor& first = aliases.tensors[0]->tensor;
  if (first.is_meta()) return at::empty({aliases.bytes()}, first.options().dtype(at::kByte));
  return bytes_of(first.storage(), aliases.begin_bytes, aliases.end_bytes);
}

/// A weight that is on `device` already, and whose memory a tensor outside the model shares.
const NamedTensor* shared_weight(const ModelTensors& model, c10::Device device) {
  absl::flat_hash_map<StorageKey, std::int64_t> holders;
  for (const auto* list : {&model.weights, &model.buffers}) {
    for (const NamedTensor& each : *list) {
      if (movable(each.tensor)) ++holders[storage_key(each.tensor)];
    }
  }
  const auto found = std::ranges::find_if(model.weights, [&](const NamedTensor& each) {
    return movable(each.tensor) && each.tensor.device() == device &&
           std::cmp_greater(holder_count(each.tensor), holders[storage_key(each.tensor)]);
  });
  return found != model.weights.end() ? &*found : nullptr;
}

}  // namespace

void warn_of_earlier_views(const ModelTensors& model, c10::Device device) {
  // A move to another device parts a weight from its views in plain PyTorch too.
  if (const NamedTensor* shared = shared_weight(model, device)) {
    log(LogLevel::Warning, shared->name,
        " gets new memory, so a view or a state_dict() of it from ",
        "before manage() keeps the old values. Take it again");
  }
}

void ModelData::check(const ModelTensors& model) const {
  for (const auto* list : {&model.weights, &model.buffers}) {
    for (const auto& [name, tensor] : *list) {
      if (tensor.defined() && tensor.is_meta() && tensor.layout() == c10::kStrided &&
          !tensor.key_set().has(c10::DispatchKey::Python)) {
        continue;
      }
      check_dense(tensor, text("managing ", name).c_str());
      if (locate(tensor)) {
        fail<StateError>(name, " is already managed. Close its runtime first. ",
                         "To put several models under one runtime, use its manage_module");
      }
    }
  }
  std::int64_t buffer_bytes = 0;
  for (const AliasGroup& aliases : alias_groups(model.buffers)) buffer_bytes += aliases.bytes();
  std::int64_t total_bytes = buffer_bytes;
  buffer_bytes += engine_.usage().fixed_bytes;
  std::int64_t host_bytes = 0;
  std::int64_t stored_bytes = stored(true).stored_bytes;
  std::int64_t largest_bytes = 0;
  std::string largest;
  for (const AliasGroup& aliases : alias_groups(model.weights)) {
    const auto& [name, tensor] = *aliases.tensors[0];
    total_bytes += aliases.bytes();
    if (tensor.is_cpu()) host_bytes += aliases.bytes();
    if (tensor.is_meta()) stored_bytes += aliases.bytes();
    if (aliases.bytes() > largest_bytes) {
      largest_bytes = aliases.bytes();
      largest = name;
    }
  }
  engine_.check_limit(largest_bytes + buffer_bytes,
                      text("one op needs ", format_bytes(largest_bytes), " for ", largest,
                           " beside ", format_bytes(buffer_bytes), " of buffers"));
  engine_.check_total({.bytes = total_bytes,
                       .tensor_count = std::ssize(model.weights),
                       .largest_bytes = largest_bytes,
                       .freed_host_bytes = host_bytes,
                       .stored_bytes = stored_bytes});
}

void ModelData::remember(const at::Tensor& tensor, const std::string& name) {
  if (records_.size() > 2 * records_after_purge_ + 64) {
    absl::erase_if(records_, [](const auto& entry) { return entry.second.tensor.expired(); });
    records_after_purge_ = records_.size();
  }
  records_.try_emplace(key_of(tensor), Record{weak_tensor(tensor), name});
}

void ModelData::remember_model_tensor(const NamedTensor& named) {
  remember(named.tensor, named.name);
  if (named.tensor.is_meta()) unfilled_.emplace_back(named.tensor, named.tensor.variable_data());
}

void ModelData::end_loading(bool filled) {
  for (const auto& [tensor, former] : std::exchange(unfilled_, {})) {
    if (!filled) assign_data(tensor, former);
  }
}

Growth ModelData::stored(bool only_frozen) const {
  Growth found;
  for (const Streamed& each : streamed_) {
    found.largest_bytes = std::max(found.largest_bytes, each.bytes);
    if (each.in_own_file && (each.frozen || !only_frozen)) found.stored_bytes += each.bytes;
  }
  return found;
}

void ModelData::count_stored() {
  for (Streamed& each : streamed_) each.in_own_file = engine_.own_file(each.id) != nullptr;
}

bool ModelData::holds(const at::Tensor& tensor) const {
  return locate(tensor).engine == &engine_ && tensor.key_set().has(kKey);
}

std::string ModelData::taken_as(const at::Tensor& tensor) const {
  const auto found = records_.find(key_of(tensor));
  return found != records_.end() ? found->second.name : "";
}

std::string ModelData::name_of(const at::Tensor& tensor) const {
  const std::string name = taken_as(tensor);
  return name.empty() && holds(tensor) ? engine_.name(locate(tensor).id) : name;
}

std::vector<at::Tensor> ModelData::tensors() const {
  std::vector<at::Tensor> alive;
  for (const auto& [address, record] : records_) {
    if (auto tensor = record.tensor.lock()) alive.emplace_back(std::move(tensor));
  }
  return alive;
}

void ModelData::take_copy(const AliasGroup& aliases, TensorKind kind) {
  const c10::Storage copy = engine_.make_copy(aliases.tensors[0]->name, kind, values_of(aliases));
  point_at(aliases, copy);
}

void ModelData::move_to_device(const at::Tensor& tensor) {
  if (tensor.device() == engine_.backend().torch_device()) return;
  assign_data(tensor, tensor_on(device_storage(engine_.backend(), 0), tensor));
}

void ModelData::take_weights(const std::vector<NamedTensor>& weights) {
  if (records_.empty() && !weights.empty() && weights.front().tensor.is_cuda()) {
    origin_ = weights.front().tensor.device();
  }
  for (const AliasGroup& aliases : alias_groups(weights)) {
    for (const NamedTensor* member : aliases.tensors) remember_model_tensor(*member);
    if (aliases.bytes() == 0) {
      for (const NamedTensor* member : aliases.tensors) move_to_device(member->tensor);
      continue;
    }
    const at::Tensor& first = aliases.tensors[0]->tensor;
    const bool was_on_gpu = first.is_cuda();
    const bool had_no_values = first.is_meta();
    take_copy(aliases, TensorKind::Weight);
    if (had_no_values) {
      streamed_.push_back({locate(first).id, aliases.bytes(), !first.requires_grad()});
    }
    // Free the fixed segment that the weight was in, so that later copies use expandable ones.
    if (was_on_gpu && aliases.bytes() >= kLeastSegmentBytes) {
      auto* cache = dynamic_cast<c10::DeviceAllocator*>(engine_.backend().allocator());
      if (cache != nullptr) cache->emptyCache();
    }
    for (const NamedTensor* member : aliases.tensors) set_key(member->tensor, true);
  }
}

void ModelData::take_buffers(const std::vector<NamedTensor>& buffers) {
  for (const AliasGroup& aliases : alias_groups(buffers)) {
    for (const NamedTensor* member : aliases.tensors) remember_model_tensor(*member);
    const at::Tensor& first = aliases.tensors[0]->tensor;
    if (first.is_meta() || !engine_.backend().owns(first.storage().data_ptr())) {
      const c10::Storage storage = device_storage(engine_.backend(), aliases.bytes());
      if (!first.is_meta()) {
        engine_.copy_across(Place::Device, TensorKind::Other, bytes_of(storage),
                            values_of(aliases));
      }
      point_at(aliases, storage);
    }
    engine_.add_fixed_bytes(aliases.bytes());
  }
}

void ModelData::take(const at::Tensor& tensor, const std::string& name, TensorKind kind) {
  if (!movable(tensor) || holds(tensor)) return;
  engine_.check_callable("adopting a tensor");
  if (const Managed found = locate(tensor); !found) {
    const bool in_bucket = kind == TensorKind::Gradient && is_bucket_view(tensor);
    const NamedTensor named{name, tensor};
    const AliasGroup aliases(named);
    const c10::Storage& storage = tensor.storage();
    const bool whole = 2 * aliases.bytes() > static_cast<std::int64_t>(storage.nbytes());
    // Memory that cannot be resized may be NumPy's.
    if (tensor.device() != engine_.backend().torch_device() || !storage.resizable()) {
      take_copy(aliases, kind);
    } else if (whole && !in_bucket) {
      engine_.take_storage(tensor.storage(), name, kind, false);
      const FlatBuffers::Parts beside = flat_buffers_.remove(tensor);
      for (const NamedTensor& part : beside.tensors) set_key(part.tensor, true);
    } else {
      take_part(tensor, name, kind);
      return;
    }
  } else if (found.engine != &engine_) {
    fail<StateError>(name,
                     " shares memory with a tensor of another runtime. Assign a clone instead");
  }
  set_key(tensor, true);
  remember(tensor, name);
}

void ModelData::take_part(const at::Tensor& tensor, const std::string& name, TensorKind kind) {
  remember(tensor, name);
  const FlatBuffers::Parts parts = flat_buffers_.add(tensor, name, kind);
  for (const AliasGroup& aliases : alias_groups(parts.tensors)) {
    take_copy(aliases, parts.kinds.at(aliases.tensors[0] - parts.tensors.data()));
    for (const NamedTensor* member : aliases.tensors) set_key(member->tensor, true);
  }
}

void ModelData::review_views() {
  if (flat_buffers_.any_waiting().empty()) return;
  try {
    // Take the buffer's other weights too. One that is never used would keep them all in it.
    for (const at::Tensor& tensor : tensors()) {
      const auto kind = movable(tensor) ? flat_buffers_.kind_beside(tensor) : std::nullopt;
      if (kind) take_part(tensor, name_of(tensor), *kind);
    }
  } catch (const Error& error) {
    log(LogLevel::Info, "some views stay in their buffer for now: ", error.what());
  }
  const std::string name = flat_buffers_.any_waiting();
  if (name.empty() || std::exchange(warned_of_views_, true)) return;
  log(LogLevel::Warning, name, " is a view of a buffer that other tensors share, so it stays on ",
      "the device and counts as no model data. Assign a clone to let it move");
}

void ModelData::forget_tensors() {
  records_.clear();
  flat_buffers_ = {};
}

void ModelData::take_apart(const at::Tensor& tensor, const std::string& name, TensorKind kind) {
  engine_.check_callable("adopting a tensor");
  if (tensor.numel() == 0) {
    move_to_device(tensor);
    return;
  }
  const NamedTensor named{name, tensor};
  take_copy(AliasGroup(named), kind);
  set_key(tensor, true);
  remember(tensor, name);
}

void ModelData::take_new(const at::Tensor& tensor, const std::string& name, TensorKind kind) {
  if (!movable(tensor) || tensor.device() != engine_.backend().torch_device()) return;
  if (!locate(tensor)) {
    if (!tensor.storage().resizable()) return;
    engine_.check_callable("adopting a tensor");
    engine_.take_storage(tensor.storage(), name, kind, true);
  }
  set_key(tensor, true);
  remember(tensor, name);
}

}  // namespace twinmem::detail
