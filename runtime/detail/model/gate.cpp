#include <twinmem/runtime/detail/model/gate.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {

std::shared_ptr<void> Gate::enter(Work work, const char* operation) {
  Lock::check_held();
  while (std::shared_ptr<Holder> holder = holder_.lock()) {
    if (holder->thread == std::this_thread::get_id()) {
      if (work == Work::Step && holder->work == Work::Step) return holder;
      fail<StateError>(operation, " is not possible in the middle of a ", holder->operation,
                       ", and nothing was changed. Let a signal handler only set a flag, and call ",
                       operation, " from the training loop");
    }
    holder.reset();
    const std::shared_future<void> left = left_;
    const Lock::Released released;
    left.wait();
  }
  auto holder = std::make_shared<Holder>(Holder{std::this_thread::get_id(), work, operation});
  left_ = holder->left.get_future();
  holder_ = holder;
  return holder;
}

bool Gate::held_for(Work work) const {
  const std::shared_ptr<Holder> holder = holder_.lock();
  return holder && holder->thread == std::this_thread::get_id() && holder->work == work;
}

}  // namespace twinmem::detail
