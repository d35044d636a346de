#include <algorithm>

#include <c10/core/CachingDeviceAllocator.h>

#include <twinmem/runtime/detail/engine/pins.h>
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
  const bool wrapped = gradient.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() != nullptr;
  return holder_count(gradient) > 1 && gradient.use_count() > (wrapped ? 2 : 1);
}

/// `set_data`, which also crosses to and from the meta device.
void become(const at::Tensor& tensor, const at::Tensor& other) {
  if (tensor.is_meta() || other.is_meta()) {
    tensor.unsafeGetTensorImpl()->shallow_copy_from(other.getIntrusivePtr());
  } else {
    tensor.set_data(other);
  }
}

void point_at(const AliasGroup& aliases, const c10::Storage& storage) {
  for (const NamedTensor* member : aliases.tensors) {
    const at::Tensor& tensor = member->tensor;
    const std::int64_t offset =
        tensor.storage_offset() * tensor.element_size() - aliases.begin_bytes;
    become(tensor, tensor_on(storage, tensor, offset));
  }
}

void copy_values(const AliasGroup& aliases, const c10::Storage& target) {
  const at::Tensor& first = aliases.tensors[0]->tensor;
  if (first.is_meta()) return;
  bytes_of(target, 0, aliases.bytes())
      .copy_(bytes_of(first.storage(), aliases.begin_bytes, aliases.end_bytes));
}

}  // namespace

void ModelData::check(const ModelTensors& model) const {
  for (const auto* list : {&model.weights, &model.buffers}) {
    for (const auto& [name, tensor] : *list) {
      if (tensor.defined() && tensor.is_meta() && tensor.layout() == c10::kStrided &&
          !tensor.key_set().has(c10::DispatchKey::Python)) {
        continue;
      }
      check_dense(tensor, text("managing ", name).c_str());
      if (block_of(tensor) != nullptr) {
        fail<StateError>(name, " is already managed. Close its runtime first. ",
                         "Models that share an optimizer are managed together, in a ModuleList");
      }
    }
  }
  std::int64_t buffer_bytes = 0;
  for (const AliasGroup& aliases : alias_groups(model.buffers)) buffer_bytes += aliases.bytes();
  const PlacementLimits limits = engine_.limits();
  const std::int64_t limit = std::min(limits.model_data_bytes, limits.capacity_bytes);
  std::int64_t total_bytes = buffer_bytes;
  std::int64_t host_bytes = 0;
  std::int64_t largest_bytes = 0;
  std::string largest;
  for (const AliasGroup& aliases : alias_groups(model.weights)) {
    const auto& [name, tensor] = *aliases.tensors[0];
    total_bytes += aliases.bytes();
    if (tensor.is_cpu()) host_bytes += aliases.bytes();
    if (aliases.bytes() > largest_bytes) {
      largest_bytes = aliases.bytes();
      largest = name;
    }
  }
  if (largest_bytes + buffer_bytes > limit) {
    fail<OutOfMemoryError>(
        limit == limits.model_data_bytes ? "model_data_limit" : "the memory limit", " is ",
        format_bytes(limit), ", but one op needs ", format_bytes(largest_bytes), " for ", largest,
        " beside ", format_bytes(buffer_bytes), " of buffers. Raise it to at least ",
        largest_bytes + buffer_bytes, " bytes");
  }
  check_total(total_bytes, host_bytes);
}

void ModelData::check_total(std::int64_t bytes, std::int64_t freed_host_bytes) const {
  const HostArena& arena = engine_.transfers().arena();
  const std::int64_t device_room = engine_.limits().room_beside(0);
  const std::int64_t held = engine_.residency().host_bytes() + engine_.residency().device_bytes();
  const std::int64_t host_room =
      std::min(arena.limit_bytes(),
               arena.mapped_bytes() + HostArena::unmapped_room_bytes() + freed_host_bytes);
  if (held + bytes <= device_room + host_room) return;
  fail<HostMemoryError>("the model data will take ", format_bytes(held + bytes),
                        ", but the device may hold ", format_bytes(device_room), " and the host ",
                        format_bytes(host_room),
                        host_room == arena.limit_bytes() ? " (host_limit)" : " (its available RAM)",
                        ". Allow more of either");
}

void ModelData::remember(const at::Tensor& tensor, const std::string& name) {
  if (records_.size() > 2 * records_after_purge_ + 64) {
    absl::erase_if(records_, [](const auto& entry) { return entry.second.tensor.expired(); });
    records_after_purge_ = records_.size();
  }
  records_.try_emplace(tensor.unsafeGetTensorImpl(),
                       Record{decltype(Record::tensor)(tensor.getIntrusivePtr()), name});
}

void ModelData::remember_model_tensor(const NamedTensor& named) {
  remember(named.tensor, named.name);
  if (named.tensor.is_meta()) unfilled_.emplace_back(named.tensor, named.tensor.variable_data());
}

void ModelData::end_loading(bool filled) {
  for (const auto& [tensor, former] : std::exchange(unfilled_, {})) {
    if (!filled) become(tensor, former);
  }
}

bool ModelData::holds(const at::Tensor& tensor) const {
  const Block* block = block_of(tensor);
  return block != nullptr && block->owner() == &engine_ && tensor.key_set().has(kKey);
}

std::string ModelData::taken_as(const at::Tensor& tensor) const {
  const auto found = records_.find(tensor.unsafeGetTensorImpl());
  return found != records_.end() ? found->second.name : "";
}

std::string ModelData::name_of(const at::Tensor& tensor) const {
  const std::string name = taken_as(tensor);
  return name.empty() && holds(tensor) ? engine_.residency().name(block_of(tensor)->id()) : name;
}

std::vector<at::Tensor> ModelData::tensors() const {
  std::vector<at::Tensor> alive;
  for (const auto& [address, record] : records_) {
    if (auto tensor = record.tensor.lock()) alive.emplace_back(std::move(tensor));
  }
  return alive;
}

void ModelData::take_in_place(const at::Tensor& tensor, const std::string& name, TensorKind kind,
                              bool is_new) {
  const c10::Storage& storage = tensor.storage();
  const auto bytes = static_cast<std::int64_t>(storage.nbytes());
  if (!engine_.backend().owns(storage.data_ptr())) {
    // Made outside the emulated device's scope, where a GPU would have made it in its own memory.
    const c10::Storage own = device_storage(engine_.backend(), bytes);
    bytes_of(own).copy_(bytes_of(storage));
    storage.set_data_ptr_noswap(own.set_data_ptr({}));
  }
  auto block = engine_.transfers().new_block(engine_.vacant_id(name, kind), bytes);
  block->exposed = !is_new && storage.use_count() > 1;
  block->take_device_memory(block->bind(storage, 0));
  if (is_new) {
    engine_.admit_created(std::move(block));
  } else {
    engine_.admit(std::move(block));
  }
}

void ModelData::take_copy(const AliasGroup& aliases, TensorKind kind) {
  auto block = engine_.transfers().new_block(engine_.vacant_id(aliases.tensors[0]->name, kind),
                                             aliases.bytes());
  const c10::Device source = aliases.tensors[0]->tensor.device();
  Place place = Place::Host;
  try {
    if (source.is_cuda()) place = Place::Device;
    if (place == Place::Host) block->reserve_host();
  } catch (const HostMemoryError&) {
    const std::int64_t room = engine_.limits().room_beside(0) - engine_.residency().device_bytes();
    if (aliases.bytes() > room) throw;
    place = Place::Device;
  }
  if (place == Place::Host) {
    copy_values(aliases, block->host_storage());
  } else {
    const c10::Storage own = device_storage(engine_.backend(), aliases.bytes());
    copy_values(aliases, own);
    block->take_device_memory(own.set_data_ptr({}));
    if (source.is_cpu()) engine_.accounts().count_move(Place::Device, kind, aliases.bytes());
  }
  const c10::Storage storage = block->make_storage(0, aliases.bytes());
  engine_.admit(std::move(block));
  point_at(aliases, storage);
}

void ModelData::move_to_device(const at::Tensor& tensor) {
  if (tensor.device() == engine_.backend().torch_device()) return;
  become(tensor, tensor_on(device_storage(engine_.backend(), 0), tensor));
}

void ModelData::take_weights(const std::vector<NamedTensor>& weights) {
  if (!weights.empty() && weights.front().tensor.is_cuda())
    origin_ = weights.front().tensor.device();
  for (const AliasGroup& aliases : alias_groups(weights)) {
    for (const NamedTensor* member : aliases.tensors) remember_model_tensor(*member);
    if (aliases.bytes() == 0) {
      for (const NamedTensor* member : aliases.tensors) move_to_device(member->tensor);
      continue;
    }
    const bool was_on_gpu = aliases.tensors[0]->tensor.is_cuda();
    take_copy(aliases, TensorKind::Weight);
    // The next copy must not land in the fixed segment that this one has left.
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
      copy_values(aliases, storage);
      if (!first.is_meta()) {
        engine_.accounts().count_move(Place::Device, TensorKind::Other, aliases.bytes());
      }
      point_at(aliases, storage);
    }
    engine_.add_fixed_bytes(aliases.bytes());
  }
}

void ModelData::take(const at::Tensor& tensor, const std::string& name, TensorKind kind) {
  if (!movable(tensor) || holds(tensor)) return;
  engine_.check_callable("adopting a tensor");
  if (const Block* block = block_of(tensor); block == nullptr) {
    const bool in_bucket = kind == TensorKind::Gradient && is_bucket_view(tensor);
    const NamedTensor named{name, tensor};
    const AliasGroup aliases(named);
    const c10::Storage& storage = tensor.storage();
    const bool whole = 2 * aliases.bytes() > static_cast<std::int64_t>(storage.nbytes());
    // Memory that cannot be resized may be NumPy's.
    if (tensor.device() != engine_.backend().torch_device() || !storage.resizable()) {
      take_copy(aliases, kind);
    } else if (whole && !in_bucket) {
      take_in_place(tensor, name, kind, false);
      const FlatBuffers::Parts beside = flat_buffers_.remove(tensor);
      for (const NamedTensor& part : beside.tensors) set_key(part.tensor, true);
    } else {
      take_part(tensor, name, kind);
      return;
    }
  } else if (block->owner() != &engine_) {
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
    // A weight that no forward or step uses would hold up all the others in its buffer.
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
  if (block_of(tensor) == nullptr) {
    if (!tensor.storage().resizable()) return;
    engine_.check_callable("adopting a tensor");
    take_in_place(tensor, name, kind, true);
  }
  set_key(tensor, true);
  remember(tensor, name);
}

}  // namespace twinmem::detail
