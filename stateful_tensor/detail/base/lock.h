#pragma once

#include <functional>

#include <twinmem/stateful_tensor/errors.h>

namespace twinmem::detail {

/// Holds the one lock that guards every manager, block and stream. One lock serves all because the
/// managers of a device evict for each other, and a storage can die on any thread. It is recursive.
class TWINMEM_API Lock {
 public:
  Lock();
  ~Lock();
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

  /// Runs `work` under the lock: now, or when this thread leaves its outermost `Lock`. Deleters use
  /// it, since they can fire in the middle of an operation. An exception from `work` is logged.
  static void run_when_idle(std::function<void()> work) noexcept;
};

/// True in a process forked from one that used twinmem. It has neither our threads nor the device.
TWINMEM_API bool in_forked_child();

/// What an embedding language provides.
struct LanguageHooks {
  /// Called around a wait for the lock. Python gives up the GIL there: the lock's holder may need
  /// it.
  void* (*before_blocking)() = nullptr;
  void (*after_blocking)(void*) = nullptr;
  /// Throws the error being handled in a form that keeps its type on the way through a PyTorch op.
  void (*rethrow_through_torch)(const Error&) = nullptr;
};

TWINMEM_API void set_language_hooks(LanguageHooks hooks);

/// Rethrows `error`, which must be the exception being handled, to a caller inside PyTorch.
[[noreturn]] void rethrow_through_torch(const Error& error);

}  // namespace twinmem::detail
