#pragma once

#include <cstdint>
#include <future>
#include <memory>
#include <thread>

namespace twinmem::detail {

/// Keeps a runtime's optimizer steps, saves, loads and its close apart, so that none of them sees
/// half of another. Another thread waits for its turn. The same thread, which can get here again
/// through a signal handler, is refused. Calls need the Lock.
class Gate {
 public:
  enum class Work : std::uint8_t {
    /// Steps nest, since one optimizer may step another.
    Step,
    Other
  };

  /// Holds the gate until the token is dropped. It gives up the Lock while it waits. `operation`
  /// must be a literal.
  [[nodiscard]] std::shared_ptr<void> enter(Work work, const char* operation);
  /// Whether this thread holds the gate for such work.
  [[nodiscard]] bool held_for(Work work) const;

 private:
  struct Holder {
    std::thread::id thread;
    Work work = Work::Other;
    const char* operation = nullptr;
    /// Destroying it wakes the threads that wait.
    std::promise<void> left;
  };

  std::weak_ptr<Holder> holder_;
  std::shared_future<void> left_;
};

}  // namespace twinmem::detail
