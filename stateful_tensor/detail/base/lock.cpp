#include <cxxabi.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <utility>
#include <vector>

#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/base/mutex.h>

namespace twinmem::detail {
namespace {

struct Shared {
  Mutex mutex;
  std::vector<std::function<void()>> deferred;
};

LanguageHooks language;
std::atomic<bool> forked{false};
thread_local int depth = 0;

Shared*& shared() {
  // Never destroyed: storages die until the very end of the process.
  static Shared* instance = [] {
    // The child gets a new mutex, because a thread that it lacks may hold the old one.
    pthread_atfork(nullptr, nullptr, [] {
      forked = true;
      if (depth == 0) shared() = new Shared;
    });
    return new Shared;
  }();
  return instance;
}

void run_deferred() {
  auto& deferred = shared()->deferred;
  while (!deferred.empty()) {
    for (const auto& work : std::exchange(deferred, {})) {
      try {
        work();
      } catch (const std::exception& error) {
        log(LogLevel::Warning, "could not release a tensor: ", error.what());
      }
    }
  }
}

void* before_blocking() {
  return language.before_blocking != nullptr ? language.before_blocking() : nullptr;
}

/// `fresh` is a mutex that the thread has just taken, and under which it has done nothing yet.
void after_blocking(void* state, Mutex* fresh = nullptr) {
  try {
    if (state != nullptr) language.after_blocking(state);
  } catch (const abi::__forced_unwind&) {
    if (fresh != nullptr) fresh->unlock();
    park_thread();
  }
}

}  // namespace

Lock::Released::Released() : depth_(std::exchange(depth, 0)) {
  if (depth_ > 0) {
    deferred_.swap(shared()->deferred);
    shared()->mutex.unlock();
  }
  language_state_ = before_blocking();
}

Lock::Released::~Released() {
  if (depth_ > 0) {
    shared()->mutex.lock();
    deferred_.swap(shared()->deferred);
    depth = depth_;
  }
  after_blocking(language_state_);
}

Lock::Lock() {
  Mutex& mutex = shared()->mutex;
  if (depth == 0 && !mutex.try_lock()) {
    void* const state = before_blocking();
    mutex.lock();
    after_blocking(state, &mutex);
  }
  ++depth;
}

Lock::~Lock() {
  if (depth == 1) run_deferred();
  if (--depth == 0) shared()->mutex.unlock();
}

void Lock::check_held(std::source_location where) {
  if (depth > 0) return;
  fail<StateError>("a fault in twinmem: ", where.function_name(), " was called without its lock");
}

void Lock::check_not_held(std::source_location where) {
  if (depth == 0) return;
  fail<StateError>(where.function_name(),
                   " would wait while twinmem's lock is held. A policy or a ",
                   "tracer's hook may not save, load or wait for other ranks");
}

void Lock::run_when_idle(std::function<void()> work) noexcept {
  const Lock lock;
  shared()->deferred.push_back(std::move(work));
}

void park_thread() {
  if (depth > 0) {
    forked = true;
    shared()->mutex.unlock();
  }
  while (true) pause();
}

bool in_forked_child() {
  return forked;
}

void set_language_hooks(LanguageHooks hooks) {
  language = hooks;
}

void rethrow_through_torch(const Error& error) {
  // Inside one of our own calls, our code is the next to catch it.
  if (depth == 0 && language.rethrow_through_torch != nullptr)
    language.rethrow_through_torch(error);
  throw;
}

}  // namespace twinmem::detail
