#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <twinmem/runtime/runtime.h>

namespace c10d {
class ProcessGroup;
}

namespace twinmem {

namespace detail {
class Sharder;
struct Sharded;
struct ShardedWeight;
}  // namespace detail

struct Sharding {
  /// Keeps weights whole from their first use until the step, as ZeRO-2 does. That saves the
  /// gathers of the backward pass and of further micro-batches, and costs a copy of the weights.
  bool keep_gathered = false;
  /// How much is gathered or reduced at once: bytes, or a fraction of the weights. By default, the
  /// size that wastes least. All ranks must give the same.
  std::optional<Size> chunk_size;
  /// Shares each weight out in whole blocks, which `AdamW8bit` needs for its 8-bit state. All ranks
  /// must give the same.
  bool whole_blocks = false;
  /// Says that all ranks run the same modules in the same order, so that they need not agree on
  /// each collective. All throw if one does not. All ranks must give the same.
  bool same_path = false;
};

/// One rank's figures for an iteration or for all, or their sum over the ranks.
struct TWINMEM_API RankStats {
  /// Between this rank's host and its device.
  std::int64_t h2d_bytes = 0;
  std::int64_t d2h_bytes = 0;
  std::int64_t move_volume = 0;
  std::int64_t evictions = 0;
  /// The chunks that went through all-gathers and reduce-scatters. Of n ranks, each sends and
  /// receives (n - 1) / n of that.
  std::int64_t gathered_bytes = 0;
  std::int64_t reduced_bytes = 0;
  /// The shares of weights, gradients and optimizer state, and the model's buffers, as of now.
  std::int64_t share_bytes = 0;
  /// Whole chunks of weights and gradients, on the device or evicted.
  std::int64_t peak_chunk_bytes = 0;
  /// Model data on the device, whole chunks included.
  std::int64_t peak_model_bytes = 0;
  /// How often the ranks exchanged messages through the group's store.
  std::int64_t rounds = 0;

  RankStats& operator+=(const RankStats& other);
};

/// More state for a checkpoint, such as an optimizer's.
struct ShardedState {
  std::string name;
  at::Tensor tensor;
  /// The weight of whose elements `tensor` holds this rank's share. With none, `tensor` is the same
  /// on all ranks.
  at::Tensor weight;
};

/// A runtime that holds only this rank's share of the weights, gradients and optimizer state.
///
/// Weights keep their shapes, and any op on one gathers its chunk. After a backward pass, `.grad()`
/// is this rank's flat share of the mean gradient. All ranks must make the calls that are marked as
/// collective, and backward calls, in the same order. In between they may take any path.
class TWINMEM_API ShardedRuntime final : public Manager {
 public:
  /// Collective. Every rank gets the weights and buffers of rank 0, or reads its shares from the
  /// files in `options.weights`. The limits are this rank's. If it fails on any rank it throws on
  /// all, and the model is as it was.
  static std::unique_ptr<ShardedRuntime> create(
      const ModelTensors& model, const c10::intrusive_ptr<c10d::ProcessGroup>& process_group,
      ManageOptions options = {}, const Sharding& sharding = {});
  /// The same for a caller that gives the tensors on the meta device their values afterwards.
  static std::unique_ptr<ShardedRuntime> create_unfilled(
      const ModelTensors& model, const c10::intrusive_ptr<c10d::ProcessGroup>& process_group,
      ManageOptions options, const Sharding& sharding);
  /// As `close(false)`, since a destructor cannot count on the other ranks.
  ~ShardedRuntime() override;

  /// Collective. Steps an optimizer that treats each element on its own, and ends the iteration.
  template <typename Optimizer>
  void step(Optimizer& optimizer) {
    const std::shared_ptr<void> shares = begin_step();
    local_->step(optimizer);
  }
  /// Collective. `local_shares` for an optimizer's step, once no rank holds a gradient back.
  [[nodiscard]] std::shared_ptr<void> begin_step();
  void end_iteration() override;
  /// Collective. Serves the other ranks' gathers until none is left inside a forward pass. Call it
  /// before a collective of your own, if the ranks may have taken different paths.
  void end_forward();
  /// Collective. Serves the other ranks' gathers until all have called it. Ranks that differ in
  /// what they say they are `doing` all throw.
  void barrier(const std::string& doing = "waiting in barrier()");

  /// See `Runtime::place_activations`.
  [[nodiscard]] std::shared_ptr<void> place_activations() { return local_->place_activations(); }
  /// While the token lives, backward passes add gradients up on each rank and reduce nothing.
  [[nodiscard]] std::shared_ptr<void> no_sync();
  /// While the token lives, each weight is this rank's flat share, as its gradient is, and ops on
  /// them are local.
  [[nodiscard]] std::shared_ptr<void> local_shares();
  /// Keeps `tensors` whole and on the device. With `write` it is collective.
  [[nodiscard]] std::shared_ptr<void> use(const std::vector<at::Tensor>& tensors,
                                          bool write = false);

  /// The elements of `weight`, in row-major order, that this rank owns: from first to second.
  /// No value for a tensor that is not sharded.
  [[nodiscard]] std::optional<std::pair<std::int64_t, std::int64_t>> share_range(
      const at::Tensor& weight) const;
  /// Collective. Joins all ranks' `share`s, such as `weight.grad()`, on the CPU in `weight`'s
  /// shape.
  [[nodiscard]] at::Tensor assemble(const at::Tensor& weight, const at::Tensor& share);
  /// Collective. Adds a small tensor on the device up over the ranks, in place.
  void sum_over_ranks(const at::Tensor& values);

  /// Collective. Each rank writes its shares, into a folder that all of them see.
  void save(const std::filesystem::path& folder, const std::vector<ShardedState>& state = {});
  /// Collective. The same, with twinmem's optimizers and each rank's random state.
  void save(const std::filesystem::path& folder, const optim::Optimizers& optimizers,
            const std::vector<ShardedState>& state = {});
  /// Collective. Each rank reads its shares of a checkpoint of any number of ranks. Nothing changes
  /// unless all of them are there and whole.
  void load(const std::filesystem::path& path, const std::vector<ShardedState>& state = {});
  /// Collective. The same, with the optimizers. The random state is restored only on as many ranks
  /// as saved it.
  void load(const std::filesystem::path& path, const optim::Optimizers& optimizers,
            const std::vector<ShardedState>& state = {});

  /// Of the last iteration, or with `totals` of all.
  [[nodiscard]] RankStats rank_stats(bool totals = false) const;
  /// Collective. The same for every rank.
  [[nodiscard]] std::vector<RankStats> stats_by_rank(bool totals = false);
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] int ranks_on_host() const { return ranks_on_host_; }
  [[nodiscard]] std::int64_t chunk_bytes() const { return chunk_bytes_; }

  /// With `gather` it is collective, and gives every rank the whole model back, with its gradients.
  /// Without, each weight stays this rank's flat share.
  void close(bool gather = true);
  /// Ends management without copying anything, for a model that is going too.
  void abandon();
  [[nodiscard]] bool closed() const { return !sharder_; }

  /// The runtime that places this rank's shares.
  [[nodiscard]] const std::shared_ptr<Runtime>& local() const { return local_; }

 private:
  ShardedRuntime(const ModelTensors& model, c10::Device origin, const detail::Sharded& sharded);
  [[nodiscard]] std::shared_ptr<detail::Sharder> sharder(const char* operation) const;
  [[nodiscard]] const detail::ShardedWeight* find(const at::Tensor& weight) const;

  std::shared_ptr<Runtime> local_;
  std::shared_ptr<detail::Sharder> sharder_;
  std::shared_ptr<void> thread_limit_;
  ModelTensors model_;
  c10::Device origin_ = c10::kCPU;
  int rank_ = 0;
  int ranks_ = 1;
  int ranks_on_host_ = 1;
  std::int64_t chunk_bytes_ = 0;
};

/// Shards a `torch::nn::Module`, or a holder of one, over `process_group`.
template <typename Module>
std::unique_ptr<ShardedRuntime> manage(Module& model,
                                       const c10::intrusive_ptr<c10d::ProcessGroup>& process_group,
                                       const ManageOptions& options = {},
                                       const Sharding& sharding = {}) {
  if constexpr (requires { model->named_parameters(); }) {
    return manage(*model, process_group, options, sharding);
  } else {
    ModelTensors tensors;
    for (const auto& item : model.named_parameters()) {
      if (item.value().defined()) tensors.weights.push_back({item.key(), item.value()});
    }
    for (const auto& item : model.named_buffers()) {
      if (item.value().defined()) tensors.buffers.push_back({item.key(), item.value()});
    }
    return ShardedRuntime::create(tensors, process_group, options, sharding);
  }
}

}  // namespace twinmem
