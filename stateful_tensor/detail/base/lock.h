#pragma once

#include <functional>
#include <source_location>
#include <vector>

#include <twinmem/stateful_tensor/errors.h>

// Note [The Lock]
// ~~~~~~~~~~~~~~~
// One recursive lock guards every engine, block and stream of the process. One serves all because
// the engines of a device evict for each other, and because a storage can die on any thread. It has
// three rules, and breaking one of the first two is a StateError in every build:
//
// 1. Whatever changes an engine, a block, a stream or the arena holds it (`check_held`).
// 2. Nothing holds it while waiting for another rank or for a checkpoint's file
//    (`check_not_held`). Code that is in the middle of an engine's operation gives it up for the
//    wait through `Engine::wait_unlocked`.
// 3. A deleter changes nothing itself, since it can fire in the middle of an operation. It hands
//    its work to `run_when_idle`.
namespace twinmem::detail {

/// Holds the Lock while it lives. See Note [The Lock].
class TWINMEM_API Lock {
 public:
  /// Gives up the Lock while it lives, however many times this thread holds it.
  class Released {
   public:
    Released();
    ~Released();
    Released(const Released&) = delete;
    Released& operator=(const Released&) = delete;

   private:
    int depth_;
    /// Work from `run_when_idle`, which must wait until this thread's operation has ended.
    std::vector<std::function<void()>> deferred_;
    void* language_state_;
  };

  Lock();
  ~Lock();
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

  static void check_held(std::source_location where = std::source_location::current());
  static void check_not_held(std::source_location where = std::source_location::current());

  /// Runs `work` under the Lock: now, or when this thread leaves its outermost `Lock`. An exception
  /// from `work` is logged.
  static void run_when_idle(std::function<void()> work) noexcept;
};

/// Stops this thread for good, and gives up the Lock if it holds it. It is for a daemon thread that
/// Python is ending at exit: unwinding that through a destructor would abort the process.
[[noreturn]] TWINMEM_API void park_thread();

/// True in a process forked from one that used twinmem. It has neither our threads nor the device.
/// It is also true at exit once a thread was parked in the middle of an operation.
TWINMEM_API bool in_forked_child();

/// A deleter for an object that needs the Lock to be destroyed, and that any thread may drop. A
/// forked child leaks the object.
struct DeleteWhenIdle {
  template <typename T>
  void operator()(T* object) const {
    if (!in_forked_child()) Lock::run_when_idle([object] { delete object; });
  }
};

/// What an embedding language provides.
struct LanguageHooks {
  /// These are called around a wait for the Lock or without it. Python gives up the GIL there,
  /// since the thread that is waited for may need it.
  void* (*before_blocking)() = nullptr;
  void (*after_blocking)(void*) = nullptr;
  /// Throws the error being handled in a form that keeps its type on the way through a PyTorch op.
  void (*rethrow_through_torch)(const Error&) = nullptr;
};
TWINMEM_API void set_language_hooks(LanguageHooks hooks);

/// Rethrows `error`, which must be the exception being handled, to a caller inside PyTorch.
[[noreturn]] void rethrow_through_torch(const Error& error);

}  // namespace twinmem::detail
