#include <string>
#include <vector>

#include <twinmem/placement/detail/host_planner.h>

#include "testing.h"

namespace twinmem::testing {
namespace {

using detail::HostHolding;
using HostState = HostHolding::State;

/// Six tensors of 10 bytes on the host, with a trace that uses them in turn.
struct TracedHost {
  TracedHost() {
    for (int i = 0; i < 6; ++i) {
      residency.set_payload(residency.add("t" + std::to_string(i), TensorKind::Weight), 10,
                            Place::Host);
    }
    for (TensorId id = 0; id < 6; ++id) use(id);
    residency.end_iteration();
  }

  void use(TensorId id) {
    residency.pin(id, Access::Read);
    residency.foresight().record_adjustment();
    residency.unpin(id);
  }

  [[nodiscard]] std::string room(const std::vector<HostHolding>& holdings, std::int64_t bytes,
                                 const detail::HostTerms& terms = {}) const {
    std::string ids;
    for (const HostHolding& each : planner.choose_room(holdings, bytes, terms)) {
      ids += each.id < 0 ? "-" : std::to_string(each.id);
    }
    return ids;
  }

  detail::Residency residency;
  detail::HostPlanner planner{residency};
};

}  // namespace

TEST_CASE("the host gives up what is cheapest to get back and needed last") {
  TracedHost host;
  host.use(0);
  std::vector<HostHolding> all;
  all.reserve(6);
  for (TensorId id = 0; id < 6; ++id) all.push_back({id, 10, HostState::Written});
  CHECK(host.room(all, 10) == "0");
  CHECK(host.room(all, 20) == "45");
  all[0].state = HostState::Unwritten;
  CHECK(host.room(all, 10) == "5");
  all[1].state = HostState::Replica;
  CHECK(host.room(all, 10) == "1");
  all[1].state = HostState::Fixed;
  all[5].starts_region = true;
  CHECK(host.room(all, 20) == "34");
  CHECK(host.room(all, 40).empty());
  all[2] = {.bytes = 10};
  CHECK(host.room(all, 20) == "-3");
  CHECK(host.room(all, 20, {.later_than = 3}).empty());
  CHECK(host.room({all[0]}, 10, {.dearest = HostState::Written}).empty());
}

TEST_CASE("the host's planner looks ahead in the trace, and remembers what was spilled") {
  TracedHost host;
  host.residency.moved(5, Place::Device);
  for (TensorId id = 0; id < 4; ++id) host.use(id);
  std::string ids;
  for (const TensorId id : host.planner.upcoming(30)) ids += std::to_string(id);
  CHECK(ids == "401");

  host.planner.note_spill(2);
  CHECK_FALSE(host.planner.will_spill(1));
  CHECK(host.planner.will_spill(2));
  CHECK_FALSE(host.planner.will_spill(2));
}

}  // namespace twinmem::testing
