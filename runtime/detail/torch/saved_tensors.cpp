#include <optional>
#include <utility>

#include <ATen/SavedTensorHooks.h>
#include <absl/cleanup/cleanup.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <twinmem/runtime/detail/torch/saved_tensors.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/torch/internals.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {
namespace {

namespace ag = torch::autograd;
using c10::DispatchKey;
using AroundUnpack = decltype(SaveObserver::Interest::around_unpack);
using PythonHookData = std::optional<std::pair<c10::SafePyObject, c10::SafePyObject>>;

SaveObserver* observer = nullptr;
ag::Engine* real_engine = nullptr;
ag::Engine* stand_in = nullptr;
thread_local std::vector<at::Tensor>* originals = nullptr;

// Nodes are held by one kind of pointer or the other, depending on the PyTorch version.
template <typename Node>
auto weakly(const std::shared_ptr<Node>& node) {
  return std::weak_ptr<Node>(node);
}
template <typename Node>
auto weakly(const c10::intrusive_ptr<Node>& node) {
  return c10::weak_intrusive_ptr<Node>(node);
}

/// Whether the storage, the dtype and the geometry are all there is to the tensor.
bool is_plain(const at::Tensor& tensor) {
  if (!tensor.is_cpu() && !tensor.is_cuda()) return false;
  const c10::DispatchKeySet keys = tensor.key_set();
  const c10::BackendComponent backend = keys.highestBackendKey();
  return keys == (c10::DispatchKeySet(tensor.is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA) |
                  c10::getAutogradRelatedKeySetFromBackend(backend) |
                  c10::getAutocastRelatedKeySetFromBackend(backend));
}

/// Holds one saved tensor as autograd would, but may leave its storage to the observer.
class OwnHooks final : public ag::SavedVariableHooks {
 public:
  void call_pack_hook(const at::Tensor& tensor) override {
    original_ = weak_tensor(tensor);
    counter_ = ag::impl::version_counter(tensor);
    version_ = counter_.current_version();
    const bool leaf = tensor.is_leaf();
    if (!leaf) maker_.emplace(weakly(tensor.grad_fn()), tensor.output_nr());
    if (is_plain(tensor) && !(leaf && tensor.requires_grad())) {
      try {
        storage_ = observer->hold(tensor.storage());
      } catch (const Error& error) {
        rethrow_through_torch(error);
      }
    }
    if (storage_) {
      type_ = tensor.scalar_type();
      sizes_ = tensor.sizes();
      strides_ = tensor.strides();
      offset_ = tensor.storage_offset();
    } else {
      // A result that its own node held would keep that node alive.
      data_ = leaf ? tensor : at::Tensor(tensor.tensor_data());
    }
  }

  at::Tensor call_unpack_hook() override {
    check_version();
    if (originals != nullptr && original_) {
      if (at::Tensor alive = strong_tensor(*original_); alive.defined()) {
        originals->push_back(std::move(alive));
      }
    }
    if (!storage_) return data_;
    try {
      c10::Storage storage = storage_->restore();
      const c10::InferenceMode ordinary_tensor(false);
      at::Tensor tensor = tensor_on(std::move(storage), type_, sizes_, strides_);
      tensor.unsafeGetTensorImpl()->set_storage_offset(offset_);
      ag::impl::set_version_counter(tensor, counter_);
      return tensor;
    } catch (const Error& error) {
      rethrow_through_torch(error);
    }
  }

  /// Compiled autograd then unpacks the tensor itself.
  [[nodiscard]] PythonHookData retrieve_unpack_hook_data() const override { return std::nullopt; }

 private:
  /// Programs and people know this error by PyTorch's first words.
  void check_version() const {
    if (counter_.current_version() == version_) return;
    std::string origin;
    if (maker_) {
      const auto node = maker_->first.lock();
      if (node) origin = c10::str(", which is output ", maker_->second, " of ", node->name(), ",");
    }
    const bool shaped = storage_ || !data_.is_nested();
    TORCH_CHECK(false,
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: [",
                storage_ ? type_ : data_.scalar_type(), " ",
                shaped && !storage_ ? data_.sizes() : c10::IntArrayRef(sizes_), "]", origin,
                " is at version ", counter_.current_version(), "; expected version ", version_,
                " instead. torch.autograd.set_detect_anomaly(True) shows which op saved it.");
  }

  std::optional<WeakTensor> original_;
  c10::VariableVersion counter_{c10::VariableVersion::DISABLED};
  std::uint32_t version_ = 0;
  std::optional<std::pair<decltype(weakly(ag::Edge().function)), std::int64_t>> maker_;
  /// Either this, or `storage_` with the rest.
  at::Tensor data_;
  std::shared_ptr<SavedStorage> storage_;
  c10::ScalarType type_ = c10::kByte;
  c10::SmallVector<std::int64_t, 5> sizes_;
  c10::SmallVector<std::int64_t, 5> strides_;
  std::int64_t offset_ = 0;
};

/// Tells of the unpacking, and leaves the work to other hooks.
class WatchedHooks final : public ag::SavedVariableHooks {
 public:
  WatchedHooks(std::unique_ptr<ag::SavedVariableHooks> inner, AroundUnpack around)
      : inner_(std::move(inner)), around_(std::move(around)) {}

  void call_pack_hook(const at::Tensor& tensor) override { inner_->call_pack_hook(tensor); }
  at::Tensor call_unpack_hook() override {
    const std::shared_ptr<void> token = around_();
    return inner_->call_unpack_hook();
  }
  [[nodiscard]] PythonHookData retrieve_unpack_hook_data() const override {
    return inner_->retrieve_unpack_hook_data();
  }

 private:
  std::unique_ptr<ag::SavedVariableHooks> inner_;
  AroundUnpack around_;
};

// The arguments of `execute` depend on the PyTorch version.
template <typename Execute>
struct Forwarding;
template <typename... Arguments>
struct Forwarding<ag::variable_list (ag::Engine::*)(Arguments...)> : ag::Engine {
  ag::variable_list execute(Arguments... arguments) override {
    return real_engine->execute(arguments...);
  }
};

/// See Note [Seeing saved tensors]. It runs nothing itself.
struct StandIn final : Forwarding<decltype(&ag::Engine::execute)> {
  std::unique_ptr<ag::AnomalyMetadata> make_anomaly_metadata() override {
    return real_engine->make_anomaly_metadata();
  }

  std::unique_ptr<ag::SavedVariableHooks> get_default_saved_variable_hooks() override {
    std::unique_ptr<ag::SavedVariableHooks> hooks = real_engine->get_default_saved_variable_hooks();
    if (!runs_plainly()) return hooks;
    SaveObserver::Interest interest = observer->before_save();
    if (!hooks && (interest.holds || interest.around_unpack)) hooks = std::make_unique<OwnHooks>();
    if (!interest.around_unpack) return hooks;
    return std::make_unique<WatchedHooks>(std::move(hooks), std::move(interest.around_unpack));
  }
};

}  // namespace

void observe_saves(SaveObserver& listener) {
  Lock::check_held();
  if (observer != nullptr) return;
  observer = &listener;
  real_engine = &ag::Engine::get_default_engine();
  stand_in = new StandIn;
  ag::set_default_engine_stub([]() -> ag::Engine& {
    return observer->listens_on_this_thread() ? *stand_in : *real_engine;
  });
}

UserHooks user_hooks() {
  const auto& stack = at::SavedTensorDefaultHooks::get_tls_state().stack;
  if (stack.empty()) return {};
  const c10::SafePyObject& pack = stack.top().first;
  return {stack.size(), pack.ptr(&pack.pyinterpreter())};
}

std::shared_ptr<void> keep_user_hooks() {
  return std::make_shared<c10::SafePyObject>(
      at::SavedTensorDefaultHooks::get_tls_state().stack.top().first);
}

bool runs_plainly() {
  const auto& hooks = at::SavedTensorDefaultHooks::get_tls_state();
  const c10::DispatchKeySet included = c10::impl::tls_local_dispatch_key_set().included_;
  return !hooks.is_tracing && !hooks.disabled_error_message &&
         !c10::impl::TorchDispatchModeTLS::any_modes_set() &&
         !included.has_any(
             c10::DispatchKeySet({DispatchKey::FuncTorchDynamicLayerFrontMode, DispatchKey::Tracer,
                                  DispatchKey::Functionalize, DispatchKey::PythonTLSSnapshot,
                                  DispatchKey::PythonDispatcher}));
}

std::vector<at::Tensor> originals_unpacked_by(absl::FunctionRef<void()> unpack) {
  std::vector<at::Tensor> found;
  const absl::Cleanup done = [outer = std::exchange(originals, &found)] { originals = outer; };
  unpack();
  return found;
}

}  // namespace twinmem::detail
