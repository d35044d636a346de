#include <algorithm>
#include <cstring>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <absl/container/flat_hash_map.h>

#include <twinmem/c/manager.h>
#include <twinmem/runtime/stateful_tensor_manager.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/host/memory.h>

struct twinmem_manager {
  twinmem::StatefulTensorManager manager;
  /// Guarded by the Lock.
  absl::flat_hash_map<twinmem::TensorId, std::shared_ptr<twinmem::StatefulTensor>> tensors;
};

namespace {

using namespace twinmem;
using twinmem::detail::fail;

static_assert(TWINMEM_COMPUTE == static_cast<int>(TensorState::Compute));
/// A manager of stateful tensors has no activations, which are the last kind.
constexpr std::size_t kKindCount = std::extent_v<decltype(twinmem_statistics::h2d_bytes_by_kind)>;
static_assert(kKindCount == static_cast<std::size_t>(TensorKind::Activation));

thread_local std::string last_error;

template <typename Call>
twinmem_status guarded(Call call) {
  const auto failed = [](twinmem_status status, const char* message) {
    last_error = message;
    return status;
  };
  try {
    call();
    return TWINMEM_OK;
  } catch (const InvalidArgumentError& error) {
    return failed(TWINMEM_INVALID_ARGUMENT, error.what());
  } catch (const StateError& error) {
    return failed(TWINMEM_STATE_ERROR, error.what());
  } catch (const OutOfMemoryError& error) {
    return failed(TWINMEM_OUT_OF_MEMORY, error.what());
  } catch (const HostMemoryError& error) {
    return failed(TWINMEM_HOST_MEMORY_ERROR, error.what());
  } catch (const PolicyError& error) {
    return failed(TWINMEM_POLICY_ERROR, error.what());
  } catch (const DeviceError& error) {
    return failed(TWINMEM_DEVICE_ERROR, error.what());
  } catch (const c10::Error& error) {
    return failed(TWINMEM_OTHER_ERROR, error.what_without_backtrace());
  } catch (const std::exception& error) {
    return failed(TWINMEM_OTHER_ERROR, error.what());
  }
}

template <typename T>
T* given(T* pointer, const char* name) {
  if (pointer == nullptr) fail<InvalidArgumentError>(name, " is NULL");
  return pointer;
}

StatefulTensorManager& manager_of(twinmem_manager* manager) {
  return given(manager, "manager")->manager;
}

std::shared_ptr<StatefulTensor> tensor_of(twinmem_manager* manager, std::int32_t id) {
  const twinmem::detail::Lock lock;
  const auto found = given(manager, "manager")->tensors.find(id);
  if (found == manager->tensors.end()) fail<InvalidArgumentError>("no tensor has the id ", id);
  return found->second;
}

std::optional<Size> size_of(const char* text, const char* name) {
  if (text == nullptr) return std::nullopt;
  try {
    return Size(text);
  } catch (const InvalidArgumentError& error) {
    fail<InvalidArgumentError>(name, ": ", error.what());
  }
}

PolicyChoice policy_of(const twinmem_options& options) {
  const char* text = options.policy;
  if (options.plugin != nullptr) return load_policy(*options.plugin, text != nullptr ? text : "");
  return text != nullptr ? text : "auto";
}

at::Tensor new_payload(const void* data, std::int64_t bytes) {
  // Smaller ones are not worth reading the system's figures for.
  constexpr std::int64_t kCheckedBytes = std::int64_t{16} << 20;
  if (bytes <= 0) fail<InvalidArgumentError>("a payload cannot have ", bytes, " bytes");
  if (bytes >= kCheckedBytes && bytes > twinmem::detail::available_host_bytes()) {
    fail<HostMemoryError>("a payload of ", format_bytes(bytes), " does not fit in the ",
                          format_bytes(twinmem::detail::available_host_bytes()),
                          " of available RAM");
  }
  at::Tensor payload = at::empty({bytes}, at::kByte);
  if (data != nullptr) {
    std::memcpy(payload.data_ptr(), data, bytes);
  } else {
    std::memset(payload.data_ptr(), 0, bytes);
  }
  return payload;
}

/// The caller's memory as a tensor, if it has the size of `tensor`.
at::Tensor buffer_for(const StatefulTensor& tensor, const void* data, std::int64_t bytes) {
  if (tensor.state() == TensorState::Free) {
    fail<StateError>("the tensor \"", tensor.name(),
                     "\" is FREE. Call twinmem_reset_payload first");
  }
  if (bytes != tensor.bytes()) {
    fail<InvalidArgumentError>("the tensor \"", tensor.name(), "\" has ", tensor.bytes(),
                               " bytes, not ", bytes);
  }
  return at::from_blob(const_cast<void*>(given(data, "data")), {bytes}, at::kByte);
}

twinmem_statistics statistics_of(const IterationStats& stats) {
  twinmem_statistics out{.iteration = stats.iteration,
                         .h2d_bytes = stats.h2d_bytes,
                         .d2h_bytes = stats.d2h_bytes,
                         .move_volume = stats.move_volume,
                         .evictions = stats.evictions,
                         .peak_model_bytes = stats.peak_model_bytes,
                         .peak_device_bytes = stats.peak_device_bytes,
                         .peak_host_bytes = stats.peak_host_bytes,
                         .stall_seconds = stats.stall_seconds(),
                         .steady = stats.steady};
  std::copy_n(stats.h2d_bytes_by_kind.begin(), kKindCount, out.h2d_bytes_by_kind);
  std::copy_n(stats.d2h_bytes_by_kind.begin(), kKindCount, out.d2h_bytes_by_kind);
  return out;
}

}  // namespace

const char* twinmem_last_error(void) {
  return last_error.c_str();
}

twinmem_status twinmem_create(const twinmem_options* options, twinmem_manager** manager) {
  return guarded([&] {
    given(manager, "manager");
    if (given(options, "options")->version != TWINMEM_C_VERSION) {
      fail<InvalidArgumentError>("the options are of version ", options->version,
                                 ", but this twinmem reads version ", TWINMEM_C_VERSION,
                                 ". Set their version to TWINMEM_C_VERSION");
    }
    const Limits limits{size_of(options->memory_limit, "memory_limit"),
                        size_of(options->model_data_limit, "model_data_limit"),
                        size_of(options->host_limit, "host_limit")};
    const Device device(options->device != nullptr ? options->device : "auto",
                        {.capacity = size_of(options->capacity, "capacity")});
    *manager = new twinmem_manager{StatefulTensorManager(device, policy_of(*options), limits)};
  });
}

void twinmem_destroy(twinmem_manager* manager) {
  delete manager;
}

twinmem_status twinmem_register(twinmem_manager* manager, const char* name, int32_t kind,
                                const void* data, int64_t bytes, int32_t* id) {
  return guarded([&] {
    given(manager, "manager");
    given(id, "id");
    if (kind < 0 || kind > TWINMEM_OTHER) fail<InvalidArgumentError>(kind, " is no twinmem_kind");
    auto tensor = std::make_shared<StatefulTensor>(
        bytes == 0 ? at::Tensor() : new_payload(data, bytes), name != nullptr ? name : "",
        std::nullopt, static_cast<TensorKind>(kind));
    const twinmem::detail::Lock lock;
    *id = manager->manager.register_tensor(tensor);
    manager->tensors.emplace(*id, std::move(tensor));
  });
}

twinmem_status twinmem_unregister(twinmem_manager* manager, int32_t id) {
  return guarded([&] {
    const twinmem::detail::Lock lock;
    const auto tensor = tensor_of(manager, id);
    manager->manager.unregister_tensor(tensor);
    manager->tensors.erase(id);
  });
}

twinmem_status twinmem_reset_payload(twinmem_manager* manager, int32_t id, const void* data,
                                     int64_t bytes) {
  return guarded([&] { tensor_of(manager, id)->payload_reset(new_payload(data, bytes)); });
}

twinmem_status twinmem_transition(twinmem_manager* manager, int32_t id, int32_t state,
                                  bool read_only) {
  return guarded([&] {
    if (state < 0 || state > TWINMEM_COMPUTE) {
      fail<InvalidArgumentError>(state, " is no twinmem_state");
    }
    tensor_of(manager, id)->trans_state(static_cast<TensorState>(state), read_only);
  });
}

twinmem_status twinmem_adjust(twinmem_manager* manager) {
  return guarded([&] { manager_of(manager).adjust_layout(); });
}

twinmem_status twinmem_data(twinmem_manager* manager, int32_t id, void** data) {
  return guarded([&] {
    given(data, "data");
    const twinmem::detail::Lock lock;
    const auto tensor = tensor_of(manager, id);
    if (tensor->state() != TensorState::Compute || !tensor->on_device()) {
      fail<StateError>("the tensor \"", tensor->name(), "\" is ", to_string(tensor->state()),
                       tensor->on_device() ? "" : " and not on the device",
                       ". It has an address only in COMPUTE, after twinmem_adjust");
    }
    *data = tensor->payload().data_ptr();
  });
}

twinmem_status twinmem_end_iteration(twinmem_manager* manager) {
  return guarded([&] { manager_of(manager).end_iteration(); });
}

twinmem_status twinmem_read(twinmem_manager* manager, int32_t id, void* data, int64_t bytes) {
  return guarded([&] {
    const twinmem::detail::Lock lock;
    const auto tensor = tensor_of(manager, id);
    const at::Tensor buffer = buffer_for(*tensor, data, bytes);
    buffer.copy_(tensor->payload());
  });
}

twinmem_status twinmem_write(twinmem_manager* manager, int32_t id, const void* data,
                             int64_t bytes) {
  return guarded([&] {
    const twinmem::detail::Lock lock;
    const auto tensor = tensor_of(manager, id);
    tensor->payload_copy(buffer_for(*tensor, data, bytes));
  });
}

twinmem_status twinmem_info(twinmem_manager* manager, int32_t id, twinmem_tensor_info* info) {
  return guarded([&] {
    const twinmem::detail::Lock lock;
    const auto tensor = tensor_of(manager, id);
    *given(info, "info") = {tensor->bytes(), static_cast<int32_t>(tensor->state()),
                            tensor->on_device()};
  });
}

twinmem_status twinmem_move_volume(twinmem_manager* manager, int64_t* bytes) {
  return guarded([&] { *given(bytes, "bytes") = manager_of(manager).cpu_gpu_move_volume(); });
}

twinmem_status twinmem_last_iteration(twinmem_manager* manager, twinmem_statistics* statistics) {
  return guarded([&] {
    given(statistics, "statistics");
    const auto last = manager_of(manager).last_iteration();
    if (!last) fail<StateError>("no iteration has ended yet. Call twinmem_end_iteration first");
    *statistics = statistics_of(*last);
  });
}

twinmem_status twinmem_totals(twinmem_manager* manager, twinmem_statistics* statistics) {
  return guarded(
      [&] { *given(statistics, "statistics") = statistics_of(manager_of(manager).totals()); });
}
