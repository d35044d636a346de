// A training loop that owns its shards and its collectives. twinmem only places the shards.
//
//   own_shards RANK RANKS FILE [DEVICE]
//
// The ranks meet in FILE, which must not exist yet. PyTorch's packages lack the headers to make a
// Gloo group in C++, so the collectives here go through a c10d store. Put your own in their place.
#include <algorithm>
#include <cstring>
#include <iostream>
#include <string>
#include <vector>

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randn.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include <twinmem/twinmem.h>

namespace {

using twinmem::ShardedParam;
using twinmem::StatefulTensorManager;
using twinmem::TensorState;

constexpr int kLayers = 6;
constexpr int kIterations = 5;
constexpr std::int64_t kWidth = 125;
constexpr std::int64_t kRows = 32;
constexpr double kRate = 0.5;

/// Evicts what is needed last. Until the first iteration has shown that, what was used first.
class FurthestFirst final : public twinmem::PlacementPolicy {
 public:
  std::vector<twinmem::TensorId> evict(const twinmem::EvictionRequest& request) override {
    using twinmem::Order;
    return request.candidates.by(request.warmup ? Order::LeastRecentlyUsed : Order::FurthestNextUse)
        .take(request.needed_bytes);
  }
};

class Collectives {
 public:
  Collectives(int rank, int ranks, const std::string& file)
      : rank(rank), ranks(ranks), store_(file, ranks) {}

  /// A row for each rank.
  at::Tensor all_gather(const at::Tensor& values) {
    const at::Tensor own = values.cpu().contiguous();
    const auto* bytes = static_cast<const std::uint8_t*>(own.const_data_ptr());
    const std::string round = std::to_string(round_++) + "/";
    store_.set(round + std::to_string(rank), std::vector(bytes, bytes + own.nbytes()));
    const at::Tensor all = at::empty({ranks, own.numel()}, own.options());
    for (int other = 0; other < ranks; ++other) {
      const auto theirs = store_.get(round + std::to_string(other));
      std::memcpy(all[other].data_ptr(), theirs.data(), std::min(theirs.size(), own.nbytes()));
    }
    return all.to(values.device());
  }

  /// This rank's shard of the mean.
  at::Tensor reduce_scatter(const at::Tensor& values) {
    const std::int64_t padding = (ranks - values.numel() % ranks) % ranks;
    const at::Tensor padded = at::constant_pad_nd(values.flatten(), {0, padding});
    return all_gather(padded).view({ranks, ranks, -1}).select(1, rank).mean(0);
  }

  const int rank;
  const int ranks;

 private:
  c10d::FileStore store_;
  std::int64_t round_ = 0;
};

at::Tensor gather(StatefulTensorManager& manager, Collectives& group, const ShardedParam& param,
                  TensorState after) {
  twinmem::ShardedTensor& data = *param.data();
  data.trans_state(TensorState::Compute, /*read_only=*/true);
  manager.adjust_layout();
  const at::Tensor whole = group.all_gather(data.payload());
  data.trans_state(after);
  return whole.flatten().slice(0, 0, data.origin_numel()).view(data.origin_shape());
}

/// One step towards giving back half of `x`, through residual layers x + tanh(x W).
double iterate(StatefulTensorManager& manager, Collectives& group,
               const std::vector<ShardedParam>& params, at::Tensor x) {
  const at::Tensor target = x / 2;
  std::vector<std::pair<at::Tensor, at::Tensor>> saved;
  for (const ShardedParam& param : params) {
    const at::Tensor branch = x.mm(gather(manager, group, param, TensorState::HoldAfterFwd)).tanh();
    saved.emplace_back(x, branch);
    x = x + branch;
  }
  const at::Tensor loss = (x - target).square().mean();

  at::Tensor dx = 2 * (x - target) / x.numel();
  for (std::size_t i = params.size(); i-- > 0;) {
    const auto& [input, branch] = saved[i];
    const at::Tensor inner = dx * (1 - branch.square());
    dx = dx + inner.mm(gather(manager, group, params[i], TensorState::HoldAfterBwd).t());
    params[i].saved_grad()->payload_reset(group.reduce_scatter(input.t().mm(inner)));
  }

  for (const ShardedParam& param : params) {
    param.saved_grad()->trans_state(TensorState::Compute, /*read_only=*/true);
    param.data()->trans_state(TensorState::Compute);
    manager.adjust_layout();
    param.data()->payload().sub_(param.saved_grad()->payload(), kRate);
    param.data()->trans_state(TensorState::Hold);
    param.saved_grad()->set_null();
  }
  return group.all_gather(loss).mean().item<double>();
}

void train(Collectives& group, const twinmem::Device& device) {
  at::manual_seed(0);
  std::vector<ShardedParam> params;
  for (int i = 0; i < kLayers; ++i) {
    params.emplace_back(at::randn({kWidth, kWidth}) / kWidth, "layer" + std::to_string(i));
    params.back().data()->shard(group.rank, group.ranks);
  }
  // Room for four shards, where weights and gradients take twelve.
  StatefulTensorManager manager(device, std::make_shared<FurthestFirst>(),
                                {.model_data_limit = 4 * params[0].data()->bytes()});
  for (const ShardedParam& param : params) param.register_with(manager);

  const at::Tensor rows =
      at::randn({kRows, kWidth}).tensor_split(group.ranks)[group.rank].to(device.torch_device());
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    const auto on_device = device.scope();
    const double loss = iterate(manager, group, params, rows);
    std::cout << "rank " << group.rank << " iteration " << iteration << ": loss " << loss
              << ", moved " << manager.cpu_gpu_move_volume() << " bytes\n";
    manager.end_iteration();
  }
}

}  // namespace

int main(int count, char** arguments) {
  if (count < 4) {
    std::cerr << "usage: own_shards RANK RANKS FILE [DEVICE]\n";
    return 2;
  }
  try {
    Collectives group(std::stoi(arguments[1]), std::stoi(arguments[2]), arguments[3]);
    train(group, count > 4 ? arguments[4] : "auto");
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
