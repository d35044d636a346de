// At 1 byte a second, every figure here can be checked by hand.
#include <algorithm>
#include <cmath>

#include <twinmem/placement/replay.h>
#include <twinmem/tracer/trace_file.h>

#include "testing.h"
#include "workloads.h"

using namespace twinmem;
using testing::built;

namespace {

std::string rounded(const std::vector<Timeline::Span>& spans) {
  std::string text;
  for (const auto& [id, start, end] : spans) {
    text += std::to_string(id) + ":" + std::to_string(std::lround(start)) + "-" +
            std::to_string(std::lround(end)) + " ";
  }
  return text;
}

/// Tensors of 10 bytes, each used in turn for `seconds`.
std::shared_ptr<const Trace> in_turn(const std::vector<TensorId>& order, bool write,
                                     double seconds) {
  TraceBuilder builder(1);
  for (int i = 0; i < 3; ++i) builder.add_tensor("t", 10, TensorKind::Weight);
  for (const TensorId id : order) {
    TracePeriod period{.seconds = seconds, .non_model_bytes = 5};
    (write ? period.write : period.read) = {id};
    builder.add_period(period);
  }
  return built(builder);
}

/// Fetches the next tensor of a ring of three, and writes the last one back.
class OneAhead : public PlacementPolicy {
 public:
  std::vector<TensorId> evict(const EvictionRequest& request) override {
    return request.candidates.take(request.needed_bytes);
  }
  Prefetch prefetch(const PlacementContext& context) override {
    const auto now = static_cast<TensorId>(context.compute_index);
    return {.fetch = {(now + 1) % 3}, .write_back = {(now + 2) % 3}};
  }
};

class Furthest : public PlacementPolicy {
 public:
  std::vector<TensorId> evict(const EvictionRequest& request) override {
    return request.candidates.by(Order::FurthestNextUse).take(request.needed_bytes);
  }
};

/// Evicts at random.
class Restless : public PlacementPolicy {
 public:
  std::vector<TensorId> evict(const EvictionRequest& request) override {
    std::vector<TensorId> ids = request.candidates.take(kNever);
    std::shuffle(ids.begin(), ids.end(), random_);
    return ids;
  }

 private:
  std::mt19937 random_{1};
};

}  // namespace

TEST_CASE("a write-back, the drop and the fetch on demand follow each other") {
  const ReplayResult result = replay(in_turn({0, 1}, true, 3), "cpu", {.timeline = true});
  CHECK(result.steady);
  CHECK(result.h2d_bytes == 20);
  CHECK(result.d2h_bytes == 20);
  CHECK(result.move_volume == 40);
  CHECK(result.h2d_bytes_by_kind == std::array<std::int64_t, kTensorKindCount>{20, 0, 0, 0});
  CHECK(result.evictions == 2);
  CHECK(result.peak_model_bytes == 10);
  CHECK(result.peak_device_bytes == 15);
  CHECK(std::lround(result.stall_seconds) == 40);
  CHECK(std::lround(result.step_seconds) == 46);
  CHECK(rounded(result.timeline.write_backs) == "1:0-10 0:23-33 ");
  CHECK(rounded(result.timeline.fetches) == "0:10-20 1:33-43 ");
  CHECK(rounded(result.timeline.stalls) == "1:0-10 0:10-20 0:23-33 1:33-43 ");
  CHECK(rounded(result.timeline.residency) == "1:0-10 0:10-33 1:33-46 ");
  CHECK(std::lround(result.timeline.periods.at(1).start_seconds) == 43);
}

TEST_CASE("a fetch ahead hides behind compute, as far as that lasts") {
  const auto [seconds, step] = GENERATE(table<double, long>({{12, 36}, {4, 30}}));
  const ReplayResult result = replay(in_turn({0, 1, 2}, false, seconds),
                                     std::make_shared<OneAhead>(), {.model_data_limit = 20});
  CHECK(result.h2d_bytes == 30);
  CHECK(result.d2h_bytes == 0);
  CHECK(std::lround(result.step_seconds) == step);
  CHECK(result.timeline.periods.empty());
}

TEST_CASE("a write waits for the write-back that still reads the tensor") {
  const ReplayResult result =
      replay(in_turn({0, 1, 2}, true, 2), std::make_shared<OneAhead>(), {.bytes_per_second = 2});
  CHECK(result.h2d_bytes == 0);
  CHECK(result.d2h_bytes == 30);
  CHECK(std::lround(result.step_seconds) == 15);
}

TEST_CASE("replay gives Gemini's volumes for three tensors") {
  const auto trace = in_turn({0, 1, 2, 0, 1}, true, 1);
  const ReplayOptions two{.model_data_limit = 20};
  CHECK(replay(trace, "gemini", two).move_volume == 60);
  CHECK(replay(trace, "cpu", two).move_volume == 100);
  CHECK(replay(trace, "auto", two).move_volume == 40);
  CHECK(replay(trace, "cuda").move_volume == 0);
  CHECK_FAILS(replay(trace, "cuda", two), OutOfMemoryError, "evicts nothing");
}

TEST_CASE("a layout that returns after several iterations gives their mean") {
  // Evicting by next use, a ring of three in room for two misses every other use.
  const ReplayResult result =
      replay(in_turn({0, 1, 2}, false, 1), std::make_shared<Furthest>(), {.model_data_limit = 20});
  CHECK(result.steady);
  CHECK(result.h2d_bytes == 15);
}

TEST_CASE("a layout that never returns is not called steady") {
  TraceBuilder builder(1);
  for (int i = 0; i < 60; ++i) builder.add_period({.read = {builder.add_tensor("t", 1)}});
  CHECK_FALSE(
      replay(built(builder), std::make_shared<Restless>(), {.model_data_limit = 30}).steady);
}

TEST_CASE("a created tensor takes no fetch, and a freed one no write-back") {
  TraceBuilder builder(1);
  const TensorId gradient = builder.add_tensor("g", 10, TensorKind::Gradient);
  const TensorId weight = builder.add_tensor("w", 4, TensorKind::Weight);
  builder.add_period({.create = {gradient}});
  builder.free(gradient);
  builder.add_period({.read = {weight}});
  const ReplayResult result = replay(built(builder), "cpu");
  CHECK(result.h2d_bytes == 4);
  CHECK(result.d2h_bytes == 0);
}

TEST_CASE("replay keeps the traced limits unless it is given another") {
  const Trace trace = load_trace(TWINMEM_TEST_DATA "/trace-v1.json");
  CHECK(replay_limits(trace) == PlacementLimits{8000, 3064, 80});
  CHECK(replay_limits(trace, {.memory_limit = 0.25}) == PlacementLimits{4000, kNever, 40});
  CHECK(replay_limits(trace, {.model_data_limit = 5000}).room_beside(1'000'000) == 5000);
  CHECK_FAILS(replay_limits(*in_turn({0}, false, 1), {.memory_limit = 0.5}), InvalidArgumentError,
              "fraction");
  CHECK_FAILS(lower_bound_bytes(trace, {.model_data_limit = 3063}), OutOfMemoryError,
              "at least 3064 bytes");
  CHECK_FAILS(replay(std::make_shared<Trace>(trace), "auto", {.memory_limit = 5063}),
              OutOfMemoryError, "at least 5064 bytes");
  CHECK_FAILS(replay(std::make_shared<Trace>(trace), "auto", {.bytes_per_second = 0}),
              InvalidArgumentError, "bytes_per_second");
}

TEST_CASE("a run that gave up pins to keep its limit can be replayed under that limit") {
  auto trace = std::make_shared<Trace>(*in_turn({0, 1}, false, 1));
  trace->limits.memory_limit_bytes = 12;
  CHECK(replay(trace).peak_device_bytes == 12);
  CHECK(lower_bound_bytes(*trace) == 20);
  CHECK_FAILS(replay(trace, "auto", {.memory_limit = 12}), OutOfMemoryError, "at least 15 bytes");
}
