#include <algorithm>
#include <map>

#include <twinmem/placement/replay.h>

#include "testing.h"
#include "workloads.h"

using namespace twinmem;

namespace {

/// Tries every sequence of evictions. Moving a tensor sooner than it must saves no bytes.
class ExhaustiveSearch {
 public:
  ExhaustiveSearch(const Trace& trace, std::int64_t capacity_bytes)
      : trace_(trace), capacity_bytes_(capacity_bytes) {}

  /// The least bytes an iteration of an endless run, by Karp's algorithm for the cheapest cycle.
  double least_mean_bytes() {
    std::vector<Costs> after{run_iteration({{Layout{}, 0}})};
    std::map<Layout, Costs> edges;
    for (std::vector<Layout> open{after[0].begin()->first}; !open.empty();) {
      const Layout layout = open.back();
      open.pop_back();
      if (edges.contains(layout)) continue;
      for (const auto& [next, bytes] : edges[layout] = run_iteration({{layout, 0}}))
        open.push_back(next);
    }
    after[0].clear();
    for (const auto& [layout, costs] : edges) after[0][layout] = 0;
    while (after.size() <= edges.size()) {
      Costs next;
      for (const auto& [layout, sum] : after.back()) {
        for (const auto& [to, bytes] : edges[layout]) lower(next, to, sum + bytes);
      }
      after.push_back(next);
    }
    double least = 1e300;
    for (const auto& [layout, sum] : after.back()) {
      double most = 0;
      for (std::size_t k = 0; k < edges.size(); ++k) {
        if (!after[k].contains(layout)) continue;
        most = std::max(most, static_cast<double>(sum - after[k][layout]) /
                                  static_cast<double>(edges.size() - k));
      }
      least = std::min(least, most);
    }
    return least;
  }

 private:
  /// Sets of tensors.
  struct Layout {
    unsigned on_device = 0;
    unsigned dirty = 0;
    unsigned freed = 0;
    auto operator<=>(const Layout&) const = default;
  };
  using Costs = std::map<Layout, std::int64_t>;

  static void lower(Costs& costs, const Layout& layout, std::int64_t bytes) {
    std::int64_t& known = costs.try_emplace(layout, bytes).first->second;
    known = std::min(known, bytes);
  }

  [[nodiscard]] std::int64_t bytes_of(unsigned set) const {
    std::int64_t bytes = 0;
    for (std::size_t id = 0; id < trace_.tensors.size(); ++id)
      bytes += (set >> id) % 2 * trace_.tensors[id].bytes;
    return bytes;
  }

  [[nodiscard]] unsigned freed_before(std::int64_t index) const {
    unsigned set = 0;
    for (const TensorFree& freed : trace_.frees) set |= freed.index == index ? 1U << freed.id : 0;
    return set;
  }

  static Layout without(Layout layout, unsigned freed) {
    return {layout.on_device & ~freed, layout.dirty & ~freed, layout.freed | freed};
  }

  [[nodiscard]] Costs run_iteration(Costs costs) const {
    std::vector<std::int64_t> pinned_until(trace_.tensors.size());
    for (std::int64_t first = 0, last = 0; last < std::ssize(trace_.uses); ++last) {
      if (!trace_.uses[last].adjusts) continue;
      Costs next;
      for (std::int64_t i = first; i <= last; ++i)
        pinned_until[trace_.uses[i].id] = trace_.uses[i].released_at;
      unsigned pinned = 0;
      for (std::size_t id = 0; id < pinned_until.size(); ++id)
        pinned |= pinned_until[id] > first ? 1U << id : 0;
      for (const auto& [before, sum] : costs) {
        Layout layout = before;
        unsigned fetched = 0;
        for (std::int64_t i = first; i <= last; ++i) {
          const unsigned tensor = 1U << trace_.uses[i].id;
          const bool born = trace_.uses[i].access == Access::Create || (layout.freed & tensor) != 0;
          fetched = born ? fetched & ~tensor : fetched | (tensor & ~layout.on_device);
          layout = {layout.on_device | tensor,
                    layout.dirty | (born || trace_.uses[i].access == Access::Write ? tensor : 0),
                    layout.freed & ~tensor};
        }
        for (unsigned evicted = 0; evicted <= layout.on_device; ++evicted) {
          if ((evicted & (pinned | ~layout.on_device)) != 0) continue;
          const Layout rest{layout.on_device & ~evicted, layout.dirty & ~evicted, layout.freed};
          if (bytes_of(rest.on_device) + trace_.non_model_bytes[last] > capacity_bytes_) continue;
          lower(next, without(rest, freed_before(last + 1)),
                sum + bytes_of(fetched) + bytes_of(evicted & layout.dirty));
        }
      }
      costs = next;
      first = last + 1;
    }
    return costs;
  }

  const Trace& trace_;
  std::int64_t capacity_bytes_;
};

}  // namespace

TEST_CASE("the lower bound is never above what exhaustive search finds, and is close to it") {
  const auto [most_bytes, closeness] = GENERATE(table<int, double>({{1, 0.95}, {6, 0.7}}));
  std::mt19937 random(most_bytes);
  double bounds = 0;
  double optima = 0;
  for (int moving = 0; moving < 300;) {
    const auto trace =
        testing::random_trace(random, 5, 4 + static_cast<int>(random() % 9), most_bytes);
    const std::int64_t capacity = 2 + most_bytes - 1 + random() % (2 * most_bytes);
    const ReplayOptions options{.memory_limit = capacity};
    std::int64_t bound = 0;
    try {
      bound = lower_bound_bytes(*trace, options);
    } catch (const OutOfMemoryError&) {
      continue;
    }
    const double optimum = ExhaustiveSearch(*trace, capacity).least_mean_bytes();
    CAPTURE(moving, capacity);
    REQUIRE(static_cast<double>(bound) <= optimum + 1e-9);
    // The search in turn bounds every policy, so it and replay agree on what moves cost.
    for (const char* policy : {"auto", "lru", "const"}) {
      REQUIRE(optimum <= static_cast<double>(replay(trace, policy, options).move_volume) + 1e-9);
    }
    bounds += static_cast<double>(bound);
    optima += optimum;
    moving += optimum > 0 ? 1 : 0;
  }
  CHECK(bounds >= closeness * optima);
}

TEST_CASE("the lower bound counts both turns of a frozen model, and both ways for written data") {
  CHECK(lower_bound_bytes(*testing::frozen_units(10, {100}, 1, 1, 1), {.model_data_limit = 300}) ==
        2 * 700);
  TraceBuilder builder;
  for (int i = 0; i < 10; ++i) builder.add_period({.write = {builder.add_tensor("t", 100)}});
  CHECK(lower_bound_bytes(builder.build(), {.model_data_limit = 300}) == 2 * 700);
  CHECK(lower_bound_bytes(builder.build(), {.model_data_limit = 1000}) == 0);
}
