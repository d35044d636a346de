#include <algorithm>

#include <ATen/ops/empty.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <twinmem/runtime/detail/checkpoint/reader.h>
#include <twinmem/runtime/detail/sharding/host_allowance.h>
#include <twinmem/runtime/detail/sharding/setup.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {
namespace {

constexpr const char* kDoing = "sharding the model";

std::int64_t bytes_of_weights(const ModelTensors& model, bool only_on_host) {
  std::int64_t bytes = 0;
  for (const auto& [name, tensor] : model.weights) {
    if (!only_on_host || tensor.is_cpu()) bytes += tensor.numel() * tensor.element_size();
  }
  return bytes;
}

void check_same_model(RankGroup& group, const ShardedWeights& weights, const ModelTensors& model,
                      const Sharding& sharding) {
  std::string own = (sharding.same_path ? "the option same_path\n" : "") + weights.describe();
  for (const auto& [name, tensor] : model.buffers) {
    own += text("the buffer ", name, " [", absl::StrJoin(tensor.sizes(), ", "), "] of ",
                c10::toString(tensor.scalar_type()), "\n");
  }
  const std::vector<std::string> all = group.exchange(own + "nothing more", kDoing);
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] == all[0]) continue;
    const std::vector<std::string> first = absl::StrSplit(all[0], '\n');
    const std::vector<std::string> other = absl::StrSplit(all[rank], '\n');
    const auto [a, b] = std::mismatch(first.begin(), first.end(), other.begin(), other.end());
    fail<InvalidArgumentError>(
        "the ranks must shard the same model in the same way, but rank 0 has ", *a, " where rank ",
        rank, " has ", *b);
  }
}

/// A gather needs a chunk and the share that it is filled from.
void check_room(Engine& engine, const ShardedWeights& weights) {
  std::int64_t needed = 0;
  const Chunk* largest = nullptr;
  for (const Chunk& chunk : weights.chunks) {
    for (const ShardedWeight* weight : chunk.weights) {
      const auto bytes = chunk.bytes + static_cast<std::int64_t>(weight->parameter.nbytes());
      if (bytes <= needed) continue;
      needed = bytes;
      largest = &chunk;
    }
  }
  if (largest == nullptr) return;
  needed += engine.usage().fixed_bytes;
  engine.check_limit(needed, text("gathering ", largest->name, " needs ", format_bytes(needed)),
                     ", or choose a smaller chunk_size");
}

/// Half of the least room that any rank has.
std::int64_t agree_on_window(RankGroup& group, Engine& engine) {
  std::int64_t least = 0;
  {
    const Lock lock;
    least = engine.limits().room_beside(0) / 2 - engine.usage().fixed_bytes;
  }
  for (const std::string& other : group.exchange(std::to_string(least), kDoing)) {
    least = std::min<std::int64_t>(least, std::stoll(other));
  }
  return least;
}

void check_all_filled(const ModelTensors& model) {
  for (const auto* list : {&model.weights, &model.buffers}) {
    for (const auto& [name, tensor] : *list) {
      if (!tensor.defined() || !tensor.is_meta()) continue;
      fail<InvalidArgumentError>(name, " is on the meta device, so it has no values. Name files ",
                                 "that hold them in the option `weights`");
    }
  }
}

/// The Parameters must show their shares.
void read_shares(const std::filesystem::path& path, const ModelTensors& model,
                 const ShardedWeights& weights, RuntimeCore& runtime) {
  CheckpointReader reader(path);
  std::vector<Piece> pieces = model_pieces(model);
  for (Piece& piece : pieces) {
    if (const ShardedWeight* weight = weights.find(piece.values)) {
      piece.shape = weight->sizes;
      piece.begin = weight->begin;
    }
  }
  reader.check(pieces, true);
  reader.check_index();
  reader.read_or_refer(pieces, runtime);
}

at::Tensor cut_share(const ShardedWeight& weight, const at::Tensor& values) {
  if (weight.begin == weight.end) return at::empty({0}, values.options());
  // Each share gets memory of its own. Views of one flat buffer would be mistaken for ties.
  const at::Tensor share = weight.share_of(values);
  return values.storage().nbytes() > values.nbytes() ? share.clone() : share;
}

void broadcast_buffers(RankGroup& group, const ModelTensors& model) {
  const OwnOps own;
  for (const auto& [name, buffer] : model.buffers) {
    if (buffer.numel() == 0) continue;
    const at::Tensor values = buffer.contiguous();
    group.broadcast(values, 0)();
    if (!values.is_same(buffer)) buffer.copy_(values);
  }
}

}  // namespace

Sharded shard_model(const ModelTensors& model, std::unique_ptr<RankGroup> group,
                    ManageOptions options, const Sharding& sharding, bool filled_later) {
  const std::optional<std::filesystem::path> files = std::exchange(options.weights, std::nullopt);
  std::unique_ptr<ShardedWeights> weights;
  group->agree(kDoing, [&] {
    if (!files && !filled_later) check_all_filled(model);
    std::optional<std::int64_t> chunk_bytes;
    if (sharding.chunk_size)
      chunk_bytes = sharding.chunk_size->bytes_of(bytes_of_weights(model, false));
    const Lock lock;
    weights = std::make_unique<ShardedWeights>(model.weights, group->rank(), group->size(),
                                               chunk_bytes, sharding.whole_blocks);
  });
  check_same_model(*group, *weights, model, sharding);
  group->warm_up(options.device);
  const HostView view = HostView::of_this_rank(options.device, bytes_of_weights(model, true));
  const HostAllowance host =
      divide_host(group->exchange(view.to_text(), "sharing out the host"), group->rank());
  if (!options.host_limit && host.host_limit_bytes) options.host_limit = *host.host_limit_bytes;

  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> originals;
  std::vector<at::Tensor> gradients;
  Sharded sharded{.ranks_on_host = host.ranks_on_host};
  try {
    group->agree(kDoing, [&] {
      warn_of_earlier_views(model, options.device.torch_device());
      for (const ShardedWeight& weight : weights->weights) {
        const OwnOps own;
        parameters.push_back(weight.parameter);
        originals.push_back(weight.parameter.variable_data());
        gradients.push_back(std::exchange(weight.parameter.mutable_grad(), {}));
        weight.parameter.set_data(cut_share(weight, originals.back()));
      }
      sharded.local = std::make_shared<Runtime>(ModelTensors{}, options);
      sharded.local->core().take_model(model, /*has_own_views=*/true);
      const Lock lock;
      check_room(sharded.local->core().engine(), *weights);
    });
    if (files) {
      group->agree(kDoing, [&] { read_shares(*files, model, *weights, sharded.local->core()); });
      sharded.local->core().mark_filled();
    }
    const Sharder::Options chosen{sharding.keep_gathered, sharding.same_path,
                                  agree_on_window(*group, sharded.local->core().engine())};
    const Lock lock;
    sharded.sharder = Sharder::create(sharded.local->core().shared_from_this(), std::move(group),
                                      std::move(weights), chosen);
    if (sharded.sharder->group().size() > 1 && !files) {
      sharded.sharder->broadcast_weights(originals);
      broadcast_buffers(sharded.sharder->group(), model);
    }
  } catch (const std::exception&) {
    // The runtime took the shares, so the Parameters must show those while it closes.
    std::shared_ptr<void> shares;
    if (sharded.sharder) {
      const Lock lock;
      shares = sharded.sharder->show_shares(false);
    }
    sharded.sharder.reset();
    sharded.local.reset();
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      assign_data(parameters[i], originals[i]);
      parameters[i].mutable_grad() = gradients[i];
    }
    throw;
  }
  for (std::size_t i = 0; i < gradients.size(); ++i) parameters[i].mutable_grad() = gradients[i];
  sharded.thread_limit = host.take_cores();
  return sharded;
}

}  // namespace twinmem::detail
