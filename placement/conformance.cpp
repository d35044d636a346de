#include <array>
#include <random>

#include <twinmem/placement/conformance.h>
#include <twinmem/placement/detail/planner.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem {
namespace {

using Ids = std::vector<TensorId>;

constexpr std::int64_t kMiB = std::int64_t{1} << 20;
constexpr int kIterations = 4;

/// A manager without a device: the real books and planner, with moves that are only counted.
class Rig {
 public:
  explicit Rig(std::shared_ptr<PlacementPolicy> policy) : planner_(books, std::move(policy)) {
    conditions.limits.capacity_bytes = 4096 * kMiB;
  }

  /// Tensors of 1 to 4 MiB. Those with no place have no payload yet.
  Ids add(int count, TensorKind kind, std::optional<Place> place = Place::Host) {
    Ids ids;
    for (int i = 0; i < count; ++i) {
      ids.push_back(books.add(detail::text(to_string(kind), " ", books.id_count()), kind));
      if (place) books.set_payload(ids.back(), size_of(ids.back()), *place);
    }
    return ids;
  }

  /// One op. A tensor with no payload is created by it.
  void use(const Ids& ids, Access access = Access::Read) {
    for (const TensorId id : ids) {
      const bool created = !books.entry(id).present;
      if (created) books.set_payload(id, size_of(id), Place::Host);
      books.pin(id, created ? Access::Create : access);
      if (created) move_volume -= size_of(id);
    }
    adjust();
    for (const TensorId id : ids) books.unpin(id);
  }

  void adjust() {
    const detail::Decision& decision = planner_.decide(conditions);
    books.list().record_adjustment();
    books.list().record_non_model(conditions.non_model_bytes);
    evict(decision.evict);
    for (const TensorId id : decision.write_back) write_back(id);
    for (const Ids* arriving : {&decision.demand, &decision.prefetch}) {
      for (const TensorId id : *arriving) {
        move_volume += books.entry(id).bytes;
        books.moved(id, Place::Device);
      }
    }
  }

  void run_out_of_memory(std::int64_t bytes) { evict(planner_.relieve(bytes, conditions)); }

  /// Times and rates become known some time after the trace itself.
  void measure() {
    books.list().find(books.list().generation())->amend([](Trace& trace) {
      trace.period_seconds.clear();
      for (const TensorUse& use : trace.uses)
        trace.period_seconds.push_back(use.adjusts ? 1e-3 : 0);
      trace.h2d_bytes_per_second = trace.d2h_bytes_per_second = 1e10;
    });
  }

  detail::Residency books;
  detail::Conditions conditions;
  std::int64_t move_volume = 0;

 private:
  static std::int64_t size_of(TensorId id) { return (1 + id * 7 % 4) * kMiB; }

  void write_back(TensorId id) {
    if (books.entry(id).dirty) move_volume += books.entry(id).bytes;
    books.written_back(id);
  }

  void evict(const Ids& ids) {
    for (const TensorId id : ids) {
      write_back(id);
      books.moved(id, Place::Host);
    }
  }

  detail::Planner planner_;
};

/// Forward, backward and a step, with activations that grow and shrink, and state that the first
/// step creates.
void train(Rig& rig) {
  constexpr int kLayers = 8;
  const Ids weights = rig.add(kLayers, TensorKind::Weight);
  const Ids gradients = rig.add(kLayers, TensorKind::Gradient, std::nullopt);
  rig.books.add_fixed_bytes(kMiB);
  Ids states;
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    for (const TensorId weight : weights) {
      rig.use({weight});
      rig.conditions.non_model_bytes += kMiB;
    }
    for (int layer = kLayers - 1; layer >= 0; --layer) {
      rig.use({weights[layer]});
      rig.use({gradients[layer]});
      rig.conditions.non_model_bytes -= kMiB;
    }
    for (int layer = 0; layer < kLayers; ++layer) {
      if (iteration == 0) states.push_back(rig.add(1, TensorKind::OptimizerState, std::nullopt)[0]);
      rig.use({weights[layer], gradients[layer], states[layer]}, Access::Write);
    }
    for (const TensorId gradient : gradients) rig.books.clear_payload(gradient);
    rig.books.end_iteration();
    if (iteration == 2) rig.measure();
  }
}

/// Uses twelve tensors in turn. `before(iteration, place, ids)` may disturb that.
template <typename Before>
void cycle(Rig& rig, std::int64_t limit_bytes, Before before) {
  Ids ids = rig.add(12, TensorKind::Weight);
  rig.conditions.limits.model_data_bytes = limit_bytes;
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    for (std::size_t place = 0; place < ids.size(); ++place) {
      before(iteration, place, ids);
      rig.use({ids[place]}, place % 3 == 0 ? Access::Write : Access::Read);
    }
    rig.books.end_iteration();
  }
}

void train_in_half(Rig& rig) {
  rig.conditions.limits = {.capacity_bytes = 36 * kMiB, .slack_bytes = kMiB};
  train(rig);
}

void train_in_least(Rig& rig) {
  rig.conditions.limits.model_data_bytes = 13 * kMiB;
  train(rig);
}

void hold_a_pin(Rig& rig) {
  cycle(rig, 12 * kMiB, [&](int /*iteration*/, std::size_t place, const Ids& ids) {
    if (place == 1) rig.books.pin(ids[5], Access::Read);
    if (place == 9) rig.books.unpin(ids[5]);
  });
}

void adjust_without_use(Rig& rig) {
  rig.adjust();
  rig.books.end_iteration();
  cycle(rig, 12 * kMiB, [&](int /*iteration*/, std::size_t /*place*/, Ids&) { rig.adjust(); });
}

void depart(Rig& rig) {
  std::mt19937 random(1);
  cycle(rig, 12 * kMiB, [&](int iteration, std::size_t place, Ids& ids) {
    if (iteration == 2) std::swap(ids[place], ids[random() % ids.size()]);
  });
}

void come_and_go(Rig& rig) {
  rig.add(2, TensorKind::Other, Place::Device);
  cycle(rig, 12 * kMiB, [&](int iteration, std::size_t place, Ids& ids) {
    if (iteration != 2 || place % 4 != 1) return;
    rig.books.clear_payload(ids[place]);
    ids[place] = rig.add(1, TensorKind::OptimizerState)[0];
  });
}

void lower_the_limit(Rig& rig) {
  cycle(rig, 24 * kMiB, [&](int iteration, std::size_t place, Ids&) {
    if (iteration == 2 && place == 6) rig.conditions.limits.model_data_bytes = 5 * kMiB;
  });
}

void fail_allocations(Rig& rig) {
  cycle(rig, 20 * kMiB, [&](int /*iteration*/, std::size_t place, Ids&) {
    if (place % 5 == 0) rig.run_out_of_memory(place == 5 ? 1 : 100 * kMiB);
  });
}

struct Scenario {
  const char* name;
  void (*run)(Rig&);
  bool may_refuse = true;
};

constexpr std::array kScenarios = {
    Scenario{"training where all fits", &train, false},
    Scenario{"training where half fits", &train_in_half},
    Scenario{"training where one op fits", &train_in_least},
    Scenario{"a pin held across other uses", &hold_a_pin},
    Scenario{"adjustments with no use", &adjust_without_use},
    Scenario{"a departure from the trace", &depart},
    Scenario{"tensors that come and go", &come_and_go},
    Scenario{"a limit lowered within an iteration", &lower_the_limit},
    Scenario{"allocations that find no memory", &fail_allocations},
};

}  // namespace

std::vector<ScenarioResult> check_policy(const PolicyChoice& policy) {
  std::vector<ScenarioResult> results;
  for (const Scenario& scenario : kScenarios) {
    Rig rig(policy.get());
    ScenarioResult& result = results.emplace_back(ScenarioResult{.scenario = scenario.name});
    const std::string where = detail::text("in the scenario \"", scenario.name, "\": ");
    try {
      scenario.run(rig);
    } catch (const OutOfMemoryError& error) {
      if (!scenario.may_refuse) detail::fail<PolicyError>(where, error.what());
      result.refused = true;
    } catch (const PolicyError& error) {
      std::throw_with_nested(PolicyError(where + error.what()));
    }
    result.move_volume = rig.move_volume;
  }
  return results;
}

}  // namespace twinmem
