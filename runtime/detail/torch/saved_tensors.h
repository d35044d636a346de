#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>
#include <absl/functional/function_ref.h>

#include <twinmem/stateful_tensor/export.h>

// Note [Seeing saved tensors]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~
// Each time autograd saves a tensor, it asks its default engine for hooks. On a thread that an
// observer listens to, twinmem puts a stand-in in that engine's place, and answers itself. This
// differs from `torch.autograd.graph.saved_tensors_hooks` in three ways: it needs no Python, the
// user's own hooks win wherever they were installed, and `torch.func` finds no hooks to refuse.
//
// Autograd does not check the version of a tensor that has hooks, so ours do that.
namespace twinmem::detail {

/// Holds the storage of saved tensors in autograd's place.
class SavedStorage {
 public:
  virtual ~SavedStorage() = default;
  /// The storage, with its values in ordinary device memory.
  virtual c10::Storage restore() = 0;
};

class SaveObserver {
 public:
  struct Interest {
    /// Whether to call `hold`. It is not called if the user has hooks.
    bool holds = false;
    /// If set, it is called before the tensor is unpacked. Its result lives until that is done.
    std::function<std::shared_ptr<void>()> around_unpack;
  };

  virtual ~SaveObserver() = default;
  [[nodiscard]] virtual bool listens_on_this_thread() const = 0;
  virtual Interest before_save() = 0;
  /// Takes the storage of a plain, unmanaged tensor. Null leaves it where it is.
  virtual std::shared_ptr<SavedStorage> hold(const c10::Storage& storage) = 0;
};

/// `observer` must never be destroyed. A second call changes nothing. Needs the Lock.
void observe_saves(SaveObserver& observer);

/// The saved-tensor hooks that Python code has installed on this thread.
struct UserHooks {
  std::size_t depth = 0;
  /// Tells the innermost pair from others, for as long as that pair exists.
  const void* identity = nullptr;

  bool operator==(const UserHooks&) const = default;
};
UserHooks user_hooks();
/// Keeps the innermost pair, and so its identity. It takes the GIL, also when it is dropped.
std::shared_ptr<void> keep_user_hooks();

/// False inside a dispatch mode, a transform of `torch.func` or a tracer.
bool runs_plainly();

/// Autograd unpacks a tensor with hooks as a new object, without the attributes or the `.grad` of
/// the one that was saved. This calls `unpack`, and returns the saved objects that still exist, in
/// the order of their unpacking. It is exported for the Python binding alone.
TWINMEM_API std::vector<at::Tensor> originals_unpacked_by(absl::FunctionRef<void()> unpack);

}  // namespace twinmem::detail
