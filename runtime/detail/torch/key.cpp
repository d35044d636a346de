#include <map>
#include <utility>

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <twinmem/runtime/detail/torch/key.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem::detail {
namespace {

/// Reaches the key set, which TensorImpl offers only to its subclasses.
struct KeyAccess : c10::TensorImpl {
  static c10::DispatchKeySet& keys(c10::TensorImpl& tensor) { return tensor.*&KeyAccess::key_set_; }
};

}  // namespace

void install_fallback(c10::DispatchKey key, torch::CppFunction fallback, const char* user) {
  static auto* const libraries = new std::map<c10::DispatchKey, torch::Library>;
  if (libraries->contains(key)) return;
  if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(key)) {
    fail<StateError>(user, " needs PyTorch's dispatch key ", c10::toString(key),
                     ", but another library", key == kKey ? ", probably torchdistx," : "",
                     " has taken it");
  }
  libraries->try_emplace(key, torch::Library::IMPL, "_", key, __FILE__, __LINE__)
      .first->second.fallback(std::move(fallback));
}

void set_key(const at::Tensor& tensor, bool on) {
  c10::DispatchKeySet& keys = KeyAccess::keys(*tensor.unsafeGetTensorImpl());
  keys = on ? keys.add(kKey) : keys.remove(kKey);
}

void set_tracer_key_on_this_thread(bool on) {
  c10::impl::tls_set_dispatch_key_included(kTracerKey, on);
}

}  // namespace twinmem::detail
