#include <filesystem>
#include <random>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <twinmem/runtime/detail/sharding/gathers.h>
#include <twinmem/runtime/detail/sharding/layout.h>
#include <twinmem/runtime/sharded_param.h>
#include <twinmem/runtime/sharded_runtime.h>

#include "fixtures.h"

namespace twinmem::testing {
namespace {

using detail::Layout;
using detail::LayoutItem;
using detail::plan_layout;

/// Counts the collectives of one kind that have been started and not yet waited for.
struct Flights {
  int now = 0;
  int most = 0;
};

class Flight final : public c10d::Work {
 public:
  explicit Flight(Flights& flights) : flights_(flights) {
    flights_.most = std::max(flights_.most, ++flights_.now);
  }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    --flights_.now;
    return true;
  }

 private:
  Flights& flights_;
};

/// A group of one rank, whose collectives in place have nothing to do. PyTorch's packages lack the
/// headers to make a Gloo group in C++, so the Python tests cover several ranks.
class LoneRank final : public c10d::ProcessGroup {
 public:
  using Work = c10::intrusive_ptr<c10d::Work>;

  LoneRank() : ProcessGroup(0, 1) {}
  Work broadcast(std::vector<at::Tensor>& /*tensors*/,
                 const c10d::BroadcastOptions& /*options*/) override {
    return {};
  }
  Work _allgather_base(at::Tensor& /*whole*/, at::Tensor& /*own*/,
                       const c10d::AllgatherOptions& /*options*/) override {
    return c10::make_intrusive<Flight>(gathers);
  }
  Work _reduce_scatter_base(at::Tensor& /*own*/, at::Tensor& /*whole*/,
                            const c10d::ReduceScatterOptions& /*options*/) override {
    return c10::make_intrusive<Flight>(reductions);
  }

  Flights gathers;
  Flights reductions;
};

/// A chain of matrices with no module, and so no hooks. It is its own optimizer.
struct Chain {
  explicit Chain(c10::Device device) {
    at::manual_seed(0);
    for (int i = 0; i < 12; ++i) {
      const at::Tensor weight = (at::randn({40, 40}) / 6).to(device).requires_grad_();
      tensors.weights.push_back({"w" + std::to_string(i), weight});
    }
  }

  void backward(at::Tensor x) const {
    for (const NamedTensor& weight : tensors.weights) x = x.mm(weight.tensor.t()).tanh();
    x.square().mean().backward();
  }

  void step() const {
    const at::NoGradGuard no_grad;
    for (const NamedTensor& weight : tensors.weights) {
      weight.tensor.sub_(weight.tensor.grad(), 0.5);
      weight.tensor.mutable_grad().reset();
    }
  }

  ModelTensors tensors;
};

TEST_CASE("a layout holds every item once, aligned, in parts that divide by the ranks") {
  std::mt19937 random(GENERATE(range(0, 20)));
  const int ranks = 1 + static_cast<int>(random() % 7);
  std::vector<LayoutItem> items(1 + random() % 60);
  for (LayoutItem& item : items) {
    item = {static_cast<std::int64_t>(2 + 2 * (random() % (1U << (random() % 18)))),
            static_cast<int>(random() % 2)};
  }
  const Layout layout = plan_layout(items, ranks, std::nullopt);
  std::vector<int> seen(items.size());
  for (const auto& chunk : layout.chunks) {
    std::int64_t end = 0;
    for (std::size_t i = 0; i < chunk.items.size(); ++i) {
      ++seen[chunk.items[i]];
      CHECK(items[chunk.items[i]].family == items[chunk.items[0]].family);
      CHECK(chunk.offsets_bytes[i] >= end);
      CHECK(chunk.offsets_bytes[i] % 64 == 0);
      end = chunk.offsets_bytes[i] + items[chunk.items[i]].bytes;
    }
    CHECK(chunk.bytes % (16 * ranks) == 0);
    CHECK((chunk.bytes >= end && chunk.bytes < end + 16 * ranks));
  }
  CHECK(seen == std::vector<int>(items.size(), 1));
}

TEST_CASE("the chunk size that wastes least is one that the repeated blocks fill") {
  std::vector<LayoutItem> items;
  for (int block = 0; block < 40; ++block) {
    for (const std::int64_t mebibytes : {18, 6, 24, 48}) items.push_back({mebibytes * kMiB});
  }
  const Layout layout = plan_layout(items, 4, std::nullopt);
  CHECK(layout.chunk_bytes == 96 * kMiB);
  CHECK(layout.waste_bytes == 0);
  CHECK(layout.chunks.size() == 40);
  CHECK(plan_layout(items, 4, 64 * kMiB).waste_bytes == 80 * 16 * kMiB);
}

TEST_CASE("an oversized weight takes its bias along") {
  const std::vector<LayoutItem> items = {{10'000}, {64}, {10'000}, {64}};
  const Layout layout = plan_layout(items, 1, 1024);
  REQUIRE(layout.chunks.size() == 2);
  CHECK(layout.chunks[1].items == std::vector<std::size_t>{2, 3});
}

TEST_CASE("chunks are gathered ahead in the order of the last pass") {
  detail::ChunkOrder order({0, 1, 2, 3});
  CHECK(order.advance(0, 2) == std::vector{1, 2});
  for (const int chunk : {3, 1, 0, 2}) order.advance(chunk, 2);
  order.end_phase();
  CHECK(order.advance(0, 2) == std::vector{3, 1});
  CHECK(order.advance(1, 1) == std::vector{0});
  CHECK(order.advance(0, 2) == std::vector{2});
}

TEST_CASE("a sharded runtime trains bit for bit through the dispatch key alone") {
  const TestDevice device;
  const Chain plain(device.torch_device());
  Chain sharded(device.torch_device());
  constexpr std::int64_t kWeightBytes = 40 * 40 * 4;
  const auto runtime = ShardedRuntime::create(
      sharded.tensors, c10::make_intrusive<LoneRank>(),
      {.device = device, .model_data_limit = 6 * kWeightBytes}, {.chunk_size = kWeightBytes});
  const at::Tensor x = at::randn({4, 40}).to(device.torch_device());
  for (int step = 0; step < 3; ++step) {
    plain.backward(x);
    plain.step();
    sharded.backward(x);
    runtime->step(sharded);
  }
  const RankStats stats = runtime->rank_stats();
  CHECK(stats.evictions > 0);
  CHECK(stats.reduced_bytes == 12 * kWeightBytes);
  CHECK(stats.peak_model_bytes <= 6 * kWeightBytes);
  CHECK(stats.share_bytes == 12 * kWeightBytes);
  runtime->close();
  for (std::size_t i = 0; i < plain.tensors.weights.size(); ++i) {
    CHECK(sharded.tensors.weights[i].tensor.equal(plain.tensors.weights[i].tensor));
  }
  CHECK_FAILS(runtime->barrier(), StateError, "closed");
}

TEST_CASE("a few collectives stay in flight while the model computes, and none after it") {
  const TestDevice device;
  const Chain chain(device.torch_device());
  const auto group = c10::make_intrusive<LoneRank>();
  const auto runtime = ShardedRuntime::create(chain.tensors, group, {.device = device});
  chain.backward(at::randn({4, 40}).to(device.torch_device()));
  CHECK(group->gathers.most == 3);
  CHECK(group->reductions.most == 3);
  CHECK(group->gathers.now + group->reductions.now == 0);
}

TEST_CASE("what a sharded runtime saves, an unsharded one loads, and the other way round") {
  const TestDevice device;
  const Scratch scratch;
  const std::filesystem::path& folder = scratch.path;
  const Chain sharded(device.torch_device());
  const at::Tensor weight = sharded.tensors.weights[3].tensor;
  const auto runtime =
      ShardedRuntime::create(sharded.tensors, c10::make_intrusive<LoneRank>(), {.device = device});
  weight.data().fill_(2);
  const at::Tensor moment = at::arange(1600, at::kFloat);
  runtime->save(folder, {{"moment", moment, weight}});

  const Chain plain(device.torch_device());
  Runtime unsharded(plain.tensors, {.device = device});
  const at::Tensor whole_moment = at::zeros({40, 40});
  unsharded.load(folder, {{"moment", whole_moment}});
  CHECK(plain.tensors.weights[3].tensor.sum().item<float>() == 3200);
  CHECK(whole_moment.flatten().equal(moment));

  plain.tensors.weights[3].tensor.data().fill_(3);
  unsharded.save(folder, {{"moment", -whole_moment}});
  CHECK_FAILS(runtime->load(folder, {{"moment", at::zeros({7}), weight}}), InvalidArgumentError,
              "1600 elements");
  runtime->load(folder, {{"moment", moment, weight}});
  CHECK(weight.sum().item<float>() == 4800);
  CHECK(moment[5].item<float>() == -5);
}

TEST_CASE("a sharded tensor remembers what it was cut from") {
  const at::Tensor whole = at::arange(10, at::kHalf).view({2, 5});
  std::vector<at::Tensor> shards;
  for (int rank = 0; rank < 4; ++rank) {
    ShardedTensor tensor(whole);
    tensor.shard(rank, 4);
    CHECK(tensor.is_sharded());
    CHECK(tensor.bytes() == 6);
    shards.push_back(tensor.payload());
  }
  ShardedTensor tensor(whole, "w");
  tensor.shard(3, 4);
  CHECK(tensor.payload().equal(at::tensor({9, 0, 0}).to(at::kHalf)));
  CHECK(tensor.origin_shape() == std::vector<std::int64_t>{2, 5});
  CHECK(tensor.origin_numel() == 10);
  CHECK(tensor.origin_dtype() == at::kHalf);
  CHECK_FAILS(tensor.shard(0, 2), StateError, "a shard already");
  CHECK_FAILS(tensor.shard(2, 2), InvalidArgumentError, "no rank 2 of 2");
  CHECK_FAILS(tensor.unshard(shards[0]), InvalidArgumentError, "has 10 elements");
  tensor.unshard(at::cat(shards));
  CHECK(!tensor.is_sharded());
  CHECK(tensor.payload().equal(whole));
}

}  // namespace
}  // namespace twinmem::testing
