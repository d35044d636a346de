#include <filesystem>
#include <fstream>
#include <functional>
#include <random>

#include <twinmem/placement/conformance.h>
#include <twinmem/placement/detail/planner.h>
#include <twinmem/placement/plugin.h>

#include "testing.h"

namespace twinmem {
namespace {

namespace fs = std::filesystem;
using Ids = std::vector<TensorId>;

const std::string kPlugin = fs::read_symlink("/proc/self/exe").parent_path() / "look_ahead.so";

class Scripted final : public PlacementPolicy {
 public:
  explicit Scripted(std::function<Ids(const EvictionRequest&)> answer)
      : answer_(std::move(answer)) {}
  Ids evict(const EvictionRequest& request) override { return answer_(request); }

 private:
  std::function<Ids(const EvictionRequest&)> answer_;
};

/// Books and a planner, with decisions entered at once.
struct Bench {
  explicit Bench(const PolicyChoice& policy) : planner(books, policy.get()) {
    conditions.limits.capacity_bytes = 1000;
  }

  TensorId add(std::int64_t bytes, Place place = Place::Host,
               TensorKind kind = TensorKind::Weight) {
    const TensorId id = books.add("w" + std::to_string(books.id_count()), kind);
    books.set_payload(id, bytes, place);
    return id;
  }

  Ids use(TensorId id) {
    books.pin(id, Access::Read);
    const detail::Decision& decision = planner.decide(conditions);
    books.list().record_adjustment();
    books.list().record_non_model(conditions.non_model_bytes);
    for (const TensorId victim : decision.evict) books.moved(victim, Place::Host);
    for (const TensorId needed : decision.demand) books.moved(needed, Place::Device);
    books.unpin(id);
    return decision.evict;
  }

  detail::Residency books;
  detail::Planner planner;
  detail::Conditions conditions;
};

TEST_CASE("every built-in policy and the example plug-in conform") {
  const std::string policy =
      GENERATE(as<std::string>(), "auto", "const", "const:budget=9MiB", "cpu", "cuda", "gemini",
               "lru", "static", "static:offload_param_frac=0.5", kPlugin, kPlugin + ":9");
  CAPTURE(policy);
  const std::vector<ScenarioResult> results = check_policy(policy);
  REQUIRE(results.size() == 9);
  for (std::size_t i = 0; i < results.size(); ++i) {
    CHECK(results[i].refused == (policy == "cuda" && i > 0));
    CHECK(results[i].move_volume > 0);
  }
}

TEST_CASE("the conformance suite finds a policy that needs a trace") {
  const auto policy = std::make_shared<Scripted>([](const EvictionRequest& request) {
    return request.warmup || request.on_trace ? request.candidates.take(kNever) : Ids{};
  });
  CHECK_FAILS(check_policy(policy), PolicyError, "in the scenario \"a departure from the trace\"");
}

TEST_CASE("a wrong answer is refused by name") {
  // Tensors 0 to 2 are candidates, 3 is pinned, 4 is on the host, and two must go for 5.
  const auto refusal = [](std::function<Ids(const EvictionRequest&)> answer) {
    Bench bench(std::make_shared<Scripted>(std::move(answer)));
    for (int i = 0; i < 5; ++i) bench.add(250, i < 4 ? Place::Device : Place::Host);
    bench.books.pin(3, Access::Read);
    return bench.use(bench.add(500));
  };
  const auto answering = [&](const Ids& ids) { return refusal([&](const auto&) { return ids; }); };
  CHECK(answering({2, 0, 1}) == Ids{2, 0});
  CHECK_FAILS(answering({0, 6}), PolicyError, "unknown id 6");
  CHECK_FAILS(answering({0, 1, -1}), PolicyError, "unknown id -1");
  CHECK_FAILS(answering({3, 0}), PolicyError, "w3 (id 3), which is pinned");
  CHECK_FAILS(answering({4, 0}), PolicyError, "not on the device");
  CHECK_FAILS(answering({0, 0}), PolicyError, "twice");
  CHECK_FAILS(answering({0, 1, 1}), PolicyError, "twice");
  CHECK_FAILS(answering({0}), PolicyError, "freed 250 of the 500 bytes needed, with 750 on offer");
  CHECK_FAILS(refusal([](const auto&) -> Ids { throw std::logic_error("no idea"); }), PolicyError,
              "evict() of the policy \"custom\" failed: no idea");
  CHECK_FAILS(refusal([](const auto&) -> Ids { throw StateError("confused"); }), PolicyError,
              "failed: confused");
  CHECK_FAILS(refusal([](const auto&) -> Ids { throw 7; }), PolicyError, "not a std::exception");
}

TEST_CASE("gemini's budget is a share of the capacity, less what the trace saw in the period") {
  Bench usual("gemini");
  Bench other("gemini: warmup_non_model_ratio = 0.5, steady_cap_ratio = 0.75");
  CHECK(usual.planner.budget_bytes(usual.conditions) == 200);
  CHECK(other.planner.budget_bytes(other.conditions) == 500);
  for (Bench* bench : {&usual, &other}) {
    for (const std::int64_t non_model : {100, 400}) {
      bench->conditions.non_model_bytes = non_model;
      // More than the share of warm-up, which is only a target.
      bench->use(bench->add(550));
    }
    bench->books.end_iteration();
    bench->conditions.non_model_bytes = 0;
    const std::int64_t cap = bench == &usual ? 900 : 750;
    bench->use(0);
    CHECK(bench->planner.budget_bytes(bench->conditions) == cap - 100);
    bench->use(1);
    CHECK(bench->planner.budget_bytes(bench->conditions) == cap - 400);
  }
}

TEST_CASE("const keeps to its bytes, or to the room in the tightest period") {
  const auto [policy, budget] =
      GENERATE(std::pair("const:budget=300", 300), std::pair("const:budget=25%", 250),
               std::pair("const", 400));
  Bench bench(policy);
  for (int i = 0; i < 8; ++i) bench.add(50 + 10 * i);
  for (int i = 0; i < 16; ++i) {
    bench.conditions.non_model_bytes = i % 8 == 6 ? 600 : 0;
    bench.use(i % 8);
    if (i == 7) bench.books.end_iteration();
    if (i < 7) continue;
    CHECK(bench.planner.budget_bytes(bench.conditions) == budget);
    CHECK((i == 7 || bench.books.device_bytes() <= budget));
  }
}

TEST_CASE("lru evicts the tensor unused for longest") {
  Bench bench("lru");
  for (int i = 0; i < 4; ++i) bench.add(300);
  for (const TensorId id : {1, 0, 2, 1}) CHECK(bench.use(id).empty());
  CHECK(bench.use(3) == Ids{0});
  CHECK(bench.use(0) == Ids{2});
}

TEST_CASE("static keeps each share on the host to within half a tensor") {
  std::mt19937 random(GENERATE(range(0, 20)));
  const double shares[] = {static_cast<double>(random() % 5) / 4,
                           static_cast<double>(random() % 5) / 4};
  Bench bench(std::make_shared<policies::Static>(policies::StaticOptions{shares[0], shares[1]}));
  const TensorKind kinds[] = {TensorKind::Weight, TensorKind::OptimizerState};
  for (int i = 0; i < 40; ++i) {
    bench.add(1 + static_cast<int>(random() % 20), random() % 2 == 0 ? Place::Host : Place::Device,
              kinds[i % 2]);
  }
  const TensorId last = bench.add(1, Place::Host, TensorKind::Gradient);
  std::vector<bool> before;
  for (int iteration = 0; iteration < 3; ++iteration) {
    for (TensorId id = 0; id <= last; ++id) bench.use(id);
    bench.books.end_iteration();
    std::vector<bool> places;
    double excess[2] = {};
    for (TensorId id = 0; id < last; ++id) {
      const Candidate tensor = bench.books.tensor(id);
      places.push_back(tensor.on_device);
      excess[id % 2] += ((tensor.on_device ? 0 : 1) - shares[id % 2]) * tensor.bytes;
    }
    CHECK(std::abs(excess[0]) <= 10);
    CHECK(std::abs(excess[1]) <= 10);
    CHECK((iteration == 0 || places == before));
    before = places;
  }
}

TEST_CASE("a text that names no policy is refused") {
  using E = InvalidArgumentError;
  CHECK_FAILS(make_policy("best"), E, "auto, const, cpu, cuda, gemini, lru");
  CHECK_FAILS(make_policy(""), E, "no policy named");
  CHECK_FAILS(make_policy("lru:depth=2"), E, "no option \"depth\". It takes none");
  CHECK_FAILS(make_policy("gemini:s=1"), E, "warmup_non_model_ratio and steady_cap_ratio");
  CHECK_FAILS(make_policy("gemini:0.5"), E, "key=value");
  CHECK_FAILS(make_policy("const:budget=1G,budget=2G"), E, "each key once");
  CHECK_FAILS(make_policy("gemini:steady_cap_ratio=high"), E, "must be a number");
  CHECK_FAILS(make_policy("gemini:steady_cap_ratio=0"), E, "(0, 1]");
  CHECK_FAILS(make_policy("gemini:warmup_non_model_ratio=nan"), E, "[0, 1]");
  CHECK_FAILS(make_policy("static:offload_optim_frac=1.5"), E, "offload_optim_frac");
}

TEST_CASE("the registry takes new names") {
  const auto lru = [] { return std::make_shared<policies::Lru>(); };
  register_policy("test-mine", lru);
  CHECK(make_policy("test-mine") != make_policy("test-mine"));
  CHECK(std::ranges::count(policy_names(), "test-mine") == 1);
  CHECK_FAILS(register_policy("test-mine", lru), InvalidArgumentError, "already registered");
  CHECK_FAILS(register_policy("auto", lru, true), InvalidArgumentError, "built-in");
  CHECK_FAILS(register_policy("a/b", lru), InvalidArgumentError, "letters, digits");
  CHECK_FAILS(register_policy("test-none", nullptr), InvalidArgumentError, "no factory");
  register_policy("test-mine", [] { return nullptr; }, true);
  CHECK_FAILS(make_policy("test-mine"), PolicyError, "gave none");
  register_policy("test-mine", lru, true);
}

TEST_CASE("a file that is no plug-in is refused") {
  const fs::path path =
      fs::temp_directory_path() / (std::to_string(std::random_device()()) + ".so");
  CHECK_FAILS(load_policy(path), PolicyError, "no such file");
  std::ofstream(path) << "not a library";
  CHECK_FAILS(load_policy(path), PolicyError, "cannot load the plug-in " + path.string());
  fs::copy_file(kPlugin, path, fs::copy_options::overwrite_existing);
  for (const int size : {5000, 100}) {
    fs::resize_file(path, size);
    CHECK_FAILS(load_policy(path), PolicyError, "cut short");
  }
  fs::remove(path);
  CHECK_FAILS(make_policy(kPlugin + ":far"), PolicyError, "the option is a number of uses");
}

TEST_CASE("a plug-in is distrusted like any policy") {
  twinmem_policy table{.version = TWINMEM_PLUGIN_VERSION + 1, .name = "odd"};
  CHECK_FAILS(load_policy(table), PolicyError, "is of version 2, but this twinmem loads version 1");
  table.version = TWINMEM_PLUGIN_VERSION;
  CHECK_FAILS(load_policy(table), PolicyError, "no evict function");
  table.evict = [](void*, const twinmem_context* request, twinmem_ids* victims) -> const char* {
    twinmem_candidate tensor;
    twinmem_use use;
    CHECK_FALSE(request->tensor(request, 99, &tensor));
    CHECK_FALSE(request->use(request, 0, &use));
    CHECK(request->candidate_after(request, 99, TWINMEM_NO_ID) == TWINMEM_NO_ID);
    CHECK(request->candidate_after(request, TWINMEM_REGISTRATION, 99) == TWINMEM_NO_ID);
    CHECK((request->needed_bytes == 150 && request->demand_count == 1 && request->demand[0] == 1));
    REQUIRE(request->tensor(request, 0, &tensor));
    CHECK((std::string(tensor.name) == "w0" && tensor.bytes == 600 && tensor.dirty));
    for (int i = 0; i < 1000; ++i) victims->push(victims, 0);
    return nullptr;
  };
  table.budget_bytes = [](void*, const twinmem_context*, std::int64_t* bytes) -> const char* {
    *bytes /= 2;
    return nullptr;
  };
  CHECK_FAILS(load_policy(table, "x"), InvalidArgumentError, "takes no options");
  Bench bench(load_policy(table));
  bench.add(600, Place::Device);
  CHECK_FAILS(bench.use(bench.add(50)), PolicyError, "\"odd\" named w0 (id 0), twice");
}

}  // namespace
}  // namespace twinmem
