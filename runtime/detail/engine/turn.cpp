#include <utility>

#include <absl/cleanup/cleanup.h>

#include <twinmem/runtime/detail/engine/turn.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {

void Turn::keep_during(absl::FunctionRef<void()> wait) {
  await();
  std::promise<void> back;
  const auto outer = std::exchange(keeper_, Keeper{std::this_thread::get_id(), back.get_future()});
  const absl::Cleanup give_back = [&] {
    keeper_ = outer;
    back.set_value();
  };
  const Lock::Released released;
  wait();
}

void Turn::await() const {
  Lock::check_held();
  while (kept_by_other()) {
    const std::shared_future<void> back = keeper_->back;
    const Lock::Released released;
    back.wait();
  }
}

}  // namespace twinmem::detail
