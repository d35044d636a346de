#include <list>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <twinmem/runtime/detail/torch/collectives.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {
namespace {

struct Collective {
  Pins pins;
  c10::intrusive_ptr<c10d::Work> work;
};

std::list<Collective>& running_collectives() {
  static auto* const collectives = new std::list<Collective>;
  return *collectives;
}

}  // namespace

void hold_until_done(Pins pins, c10::ArrayRef<c10::IValue> results) {
  if (pins.empty() || results.empty() || !results.back().isCustomClass()) return;
  auto work = results.back().toCustomClass<c10d::Work>();
  if (!work) return;
  const Lock lock;
  running_collectives().push_back({std::move(pins), std::move(work)});
}

void release_finished_collectives() {
  running_collectives().remove_if(
      [](const Collective& collective) { return collective.work->isCompleted(); });
}

}  // namespace twinmem::detail
