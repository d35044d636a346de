#pragma once

#include <future>
#include <optional>
#include <thread>

#include <absl/functional/function_ref.h>

namespace twinmem::detail {

/// Reserves an engine for a thread that has given up the Lock in the middle of an operation, to
/// wait for other ranks. Other threads may use other engines and read this one's statistics
/// meanwhile, but must wait before they change it. Calls need the Lock.
class Turn {
 public:
  /// Runs `wait` without the Lock, and keeps the turn until it returns.
  void keep_during(absl::FunctionRef<void()> wait);
  /// Gives up the Lock for as long as another thread keeps the turn.
  void await() const;

  [[nodiscard]] bool kept() const { return keeper_.has_value(); }
  [[nodiscard]] bool kept_by_other() const {
    return keeper_ && keeper_->thread != std::this_thread::get_id();
  }

 private:
  struct Keeper {
    std::thread::id thread;
    std::shared_future<void> back;
  };

  std::optional<Keeper> keeper_;
};

}  // namespace twinmem::detail
