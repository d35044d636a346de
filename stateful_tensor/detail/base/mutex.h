#pragma once

#include <absl/synchronization/mutex.h>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

namespace twinmem::detail {

/// absl::Mutex, made visible to ThreadSanitizer: a system Abseil is not built with its annotations.
class Mutex {
 public:
  void lock() {
    mutex_.Lock();
    acquired();
  }
  bool try_lock() {
    const bool locked = mutex_.TryLock();
    if (locked) acquired();
    return locked;
  }
  void unlock() {
    releasing();
    mutex_.Unlock();
  }

 private:
#ifdef __SANITIZE_THREAD__
  void acquired() { __tsan_acquire(this); }
  void releasing() { __tsan_release(this); }
#else
  static void acquired() {}
  static void releasing() {}
#endif

  absl::Mutex mutex_;
};

}  // namespace twinmem::detail
