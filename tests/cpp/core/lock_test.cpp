#include <future>

#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

#include "network.h"

namespace twinmem::testing {
namespace {

using detail::Lock;

TEST_CASE("an engine and a stream refuse a caller without the lock") {
  const TestDevice device;
  const Network network(1, c10::kCPU);
  const Runtime runtime(network.model, {.device = device});
  CHECK_FAILS(runtime.core().engine().move(0, Place::Device), StateError, "without its lock");
  CHECK_FAILS(device.state()->streams().run_on_cpu([] {}), StateError, "without its lock");
}

TEST_CASE("a file is never read or written under the lock") {
  const TestDevice device;
  const Scratch scratch;
  const Network network(1, c10::kCPU);
  Runtime runtime(network.model, {.device = device});
  runtime.save(scratch.path);
  const Lock lock;
  CHECK_FAILS(runtime.save(scratch.path), StateError, "lock is held");
  CHECK_FAILS(runtime.load(scratch.path), StateError, "lock is held");
}

TEST_CASE("a released lock serves other threads, and keeps this one's idle work for later") {
  bool ran = false;
  {
    const Lock outer;
    const Lock inner;
    Lock::run_when_idle([&] { ran = true; });
    {
      const Lock::Released released;
      CHECK_NOTHROW(Lock::check_not_held());
      std::async(std::launch::async, [] { const Lock other; }).get();
    }
    CHECK_NOTHROW(Lock::check_held());
    CHECK(!ran);
  }
  CHECK(ran);
}

}  // namespace
}  // namespace twinmem::testing
