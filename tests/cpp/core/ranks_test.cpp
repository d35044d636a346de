#include <limits>

#include <twinmem/runtime/adam.h>
#include <twinmem/runtime/sharded_runtime.h>

#include "network.h"
#include "thread_ranks.h"

namespace twinmem::testing {
namespace {

constexpr int kLayers = 3;
constexpr int kSteps = 5;
constexpr int kOverflowingStep = 2;
constexpr double kMaxNorm = 0.01;

struct Outcome {
  at::Tensor weights;
  std::vector<float> norms;
  optim::AdamProgress progress;
};

/// Trains on two micro-batches a step: one on each of two ranks, or both in one process.
class Job {
 public:
  explicit Job(std::function<void(at::Tensor&)> sum_over_ranks = {})
      : optimizer({{.params = network.weights(), .lr = 0.01}},
                  {.max_grad_norm = kMaxNorm,
                   .loss_scale = 1024,
                   .loss_scale_growth_interval = 100,
                   .sum_over_ranks = std::move(sum_over_ranks)}) {}

  std::unique_ptr<ShardedRuntime> shard(const ThreadRank::Group& group) {
    return ShardedRuntime::create(network.model, group,
                                  {.device = device, .model_data_limit = 8 * Network::kMatrixBytes},
                                  {.chunk_size = 2 * Network::kMatrixBytes});
  }

  void train(ShardedRuntime& runtime, int first_step, int end_step) {
    for (int step = first_step; step < end_step; ++step) {
      for (int batch = runtime.rank(); batch < 2; batch += runtime.ranks()) {
        backward(step, batch, runtime.ranks() / 2.0);
      }
      runtime.step(optimizer);
      note_step();
    }
  }

  void train_alone(int first_step, int end_step) {
    for (int step = first_step; step < end_step; ++step) {
      for (const int batch : {0, 1}) backward(step, batch, 0.5);
      optimizer.step();
      note_step();
    }
  }

  [[nodiscard]] Outcome outcome() const {
    std::vector<at::Tensor> flat;
    for (const at::Tensor& weight : network.weights()) flat.push_back(weight.detach().flatten());
    return {at::cat(flat), norms_, optimizer.progress()};
  }

  Device device{"emulated"};
  Network network{kLayers, c10::kCPU};
  optim::AdamW optimizer;

 private:
  void backward(int step, int batch, double factor) {
    const std::vector<at::Tensor> weights = network.weights();
    at::Tensor x = at::arange(4 * Network::kWidth, at::kFloat).add(7 * step + 3 * batch).cos();
    x = x.view({4, Network::kWidth});
    for (std::size_t i = 0; i < weights.size(); i += 2) {
      x = x.matmul(weights[i].t()).add(weights[i + 1]).tanh();
    }
    // It spoils a single element of the gradient, which lies in the share of one rank alone.
    const bool overflows = step == kOverflowingStep && batch == 1;
    const float slope = overflows ? std::numeric_limits<float>::infinity() : 0;
    const at::Tensor loss = x.square().mean().add(weights.back()[-1].mul(slope));
    optimizer.scale_loss(loss.mul(factor)).backward();
  }

  void note_step() {
    optimizer.zero_grad();
    norms_.push_back(optimizer.last_grad_norm().item<float>());
  }

  std::vector<float> norms_;
};

Outcome in_one_process() {
  Job job;
  job.train_alone(0, kSteps);
  return job.outcome();
}

std::vector<Outcome> on_two_ranks(const std::function<void(at::Tensor&)>& sum_over_ranks = {}) {
  return on_ranks(2, [&](const ThreadRank::Group& group) {
    Job job(sum_over_ranks);
    const auto runtime = job.shard(group);
    job.train(*runtime, 0, kSteps);
    runtime->close();
    return job.outcome();
  });
}

TEST_CASE("two ranks clip and skip as one process does, when only one of them overflows") {
  const Outcome expected = in_one_process();
  REQUIRE(expected.progress.skipped_steps == 1);
  REQUIRE(*std::ranges::min_element(expected.norms) > kMaxNorm);
  for (const Outcome& rank : on_two_ranks()) {
    CHECK(rank.norms == expected.norms);
    CHECK(rank.progress.skipped_steps == 1);
    CHECK(rank.progress.loss_scale == 512);
    CHECK(rank.weights.equal(expected.weights));
  }
}

TEST_CASE("a sum over the ranks that the caller gives takes the place of the runtime's") {
  const std::vector<Outcome> apart = on_two_ranks([](at::Tensor& /*own*/) {});
  CHECK(apart[0].norms[0] != apart[1].norms[0]);
  CHECK(apart[0].progress.skipped_steps + apart[1].progress.skipped_steps == 1);
}

TEST_CASE("what two ranks save of AdamW resumes on two ranks and in one process") {
  const Scratch scratch;
  constexpr int kSaved = kOverflowingStep + 1;
  on_ranks(2, [&](const ThreadRank::Group& group) {
    Job job;
    const auto runtime = job.shard(group);
    job.train(*runtime, 0, kSaved);
    runtime->save(scratch.path, job.optimizer);
    return 0;
  });
  std::vector<Outcome> resumed = on_ranks(2, [&](const ThreadRank::Group& group) {
    Job job;
    const auto runtime = job.shard(group);
    runtime->load(scratch.path, job.optimizer);
    job.train(*runtime, kSaved, kSteps);
    runtime->close();
    return job.outcome();
  });
  Job alone;
  Runtime runtime(alone.network.model, {.device = alone.device});
  runtime.load(scratch.path, alone.optimizer);
  alone.train_alone(kSaved, kSteps);
  resumed.push_back(alone.outcome());

  const Outcome expected = in_one_process();
  for (const Outcome& each : resumed) {
    CHECK(each.progress.loss_scale == 512);
    CHECK(each.weights.equal(expected.weights));
  }
}

TEST_CASE("a load that fails on one rank fails on both, and changes nothing") {
  const Scratch scratch;
  const auto errors = on_ranks(2, [&](const ThreadRank::Group& group) {
    Job job;
    const auto runtime = job.shard(group);
    runtime->save(scratch.path, job.optimizer);
    job.train(*runtime, 0, 1);
    const auto path = scratch.path / (runtime->rank() == 1 ? "absent" : "");
    const std::string error = error_of<Error>([&] { runtime->load(path, job.optimizer); });
    job.train(*runtime, 1, kSteps);
    runtime->close();
    return std::pair(error, job.outcome());
  });
  CHECK(contains(errors[0].first, "rank 1"));
  for (const auto& [error, outcome] : errors) {
    CHECK(contains(error, "absent"));
    CHECK(outcome.weights.equal(in_one_process().weights));
  }
}

}  // namespace
}  // namespace twinmem::testing
