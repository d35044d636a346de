#pragma once

#include <c10/core/DispatchKey.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace at {
class Tensor;
}

namespace torch {
class CppFunction;
}

// The dispatch keys that twinmem borrows, and the ways to hide an op from a key.
namespace twinmem::detail {

/// Marks managed tensors. It is borrowed from torchdistx. It ranks above autograd and autocast, and
/// views inherit it.
inline constexpr c10::DispatchKey kKey = c10::DispatchKey::DeferredInit;
/// Marks a thread that the parameter tracer listens to. It ranks above `kKey`, and only PyTorch's
/// own tests use it.
inline constexpr c10::DispatchKey kTracerKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

/// Routes every op on a tensor with `kKey` through twinmem. Throws StateError if the key is taken.
void install_interception();
/// Routes every op that has `key` through `fallback`, unless that was done before. It is never
/// undone, since a tensor or a thread can keep the key until the process ends. If another library
/// has the key, it throws StateError, which names the `user`. Needs the Lock.
void install_fallback(c10::DispatchKey key, torch::CppFunction fallback, const char* user);

void set_key(const at::Tensor& tensor, bool on);
/// Autograd hands this setting on to its own threads.
void set_tracer_key_on_this_thread(bool on);

/// While it lives, this thread's ops skip the given keys.
using WithoutKeys = c10::impl::ExcludeDispatchKeyGuard;

/// While it lives, this thread's ops run as if no mode were set: no autograd, inference mode,
/// autocast or Python mode. It is for our own work, which can run inside any of the user's ops.
class WithoutModes {
 private:
  c10::InferenceMode ordinary_tensors_{false};
  c10::NoGradGuard no_grad_;
  c10::impl::ForceDispatchKeyGuard keys_{c10::default_included_set,
                                         c10::default_excluded_set | c10::python_ks};
};

}  // namespace twinmem::detail
