#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/runtime/detail/sharding/directory.h>
#include <twinmem/runtime/detail/sharding/gathers.h>
#include <twinmem/runtime/detail/sharding/reductions.h>
#include <twinmem/runtime/detail/sharding/rounds.h>

namespace twinmem::detail {

/// Makes a sharded model look whole: it follows the uses of weights and the passes, and turns them
/// into gathers, reductions and rounds. Calls need the Lock, except where `Distribution` says
/// otherwise.
class Sharder final : public Distribution,
                      public EngineClient,
                      public std::enable_shared_from_this<Sharder> {
 public:
  struct Options {
    bool keep_gathered = false;
    bool same_path = false;
    /// See `Gathers`.
    std::int64_t window_bytes = 0;
  };

  /// The Parameters must hold their shares, managed by `core`. They are left whole.
  static std::shared_ptr<Sharder> create(std::shared_ptr<RuntimeCore> core,
                                         std::unique_ptr<RankGroup> group,
                                         std::unique_ptr<ShardedWeights> model,
                                         const Options& options);

  [[nodiscard]] int rank() const override { return group_->rank(); }
  [[nodiscard]] int ranks() const override { return group_->size(); }
  [[nodiscard]] std::optional<Share> share_of(const at::Tensor& parameter) const override;
  [[nodiscard]] bool gathers(const at::Tensor& tensor) const override {
    return directory_.whole_of(tensor) != nullptr;
  }
  /// Any thread may drop the token.
  std::shared_ptr<void> gather(const at::Tensor& tensor, Access access) override;
  [[nodiscard]] bool concerns(const OpCall& call) const override;
  void run_op(const OpCall& call, c10::function_ref<void()> run_locally) override;
  void sum_over_ranks(const at::Tensor& values) override;
  std::shared_ptr<void> meet_on_shares(const std::string& doing) override;
  std::vector<std::string> all_gather(const std::string& text) override;

  /// See `Rounds::meet`.
  std::vector<std::string> meet(const std::string& doing, const std::string& note = "");
  /// The same, but it throws if a rank holds gradients back.
  void meet_with_gradients(const std::string& doing);
  /// See `Rounds::end_forward`. Inside a backward pass it does nothing.
  void end_forward();

  /// Has each Parameter show its share while the token lives. With `only_trained_change`, the
  /// caller promises to leave frozen weights alone, so their gathered chunks stay good.
  [[nodiscard]] std::shared_ptr<void> show_shares(bool only_trained_change);
  /// Backward passes reduce nothing while the token lives.
  [[nodiscard]] std::shared_ptr<void> hold_gradients_back();
  [[nodiscard]] bool showing_shares() const { return share_depth_ > 0; }
  /// Gives up every whole chunk, and the gradients that are not reduced yet.
  void drop_chunks();
  /// Drops a gradient that `no_sync` has held back.
  void forget_gradient(const ShardedWeight& weight);
  [[nodiscard]] bool holds_gradients_back();

  /// All ranks' `share`s of a tensor shaped like `weight`, joined on the CPU. It is a collective.
  at::Tensor assemble(const ShardedWeight& weight, const at::Tensor& share);
  /// Gives every rank the weights of rank 0, whose whole values `originals` are. It passes over
  /// those on the meta device.
  void broadcast_weights(const std::vector<at::Tensor>& originals);

  [[nodiscard]] RankGroup& group() { return *group_; }
  [[nodiscard]] ShardedWeights& model() { return *model_; }
  [[nodiscard]] BufferHome& home() { return home_; }
  [[nodiscard]] const Directory& directory() const { return directory_; }

 private:
  class Busy;

  Sharder(std::shared_ptr<RuntimeCore> core, std::unique_ptr<RankGroup> group,
          std::unique_ptr<ShardedWeights> model, const Options& options);
  void watch(ShardedWeight& weight);
  void follow_pass();
  void take_gradient(ShardedWeight& weight, const at::Tensor& gradient);
  at::Tensor new_gradient(ShardedWeight& weight);
  void cut_assigned_gradients();
  void end_pass();
  void drop_pass();

  void show_whole();
  template <typename Undo>
  std::shared_ptr<void> until_dropped(Undo undo);
  void release_spare_pins() override;

  std::shared_ptr<RuntimeCore> core_;
  std::unique_ptr<RankGroup> group_;
  std::unique_ptr<ShardedWeights> model_;
  BufferHome home_;
  Gathers gathers_;
  Reductions reductions_;
  Rounds rounds_;
  Directory directory_;
  /// For each weight, what diverts its gradients.
  std::vector<std::shared_ptr<void>> watches_;
  std::weak_ptr<void> pass_;
  bool in_pass_ = false;
  bool only_trained_change_ = false;
  /// How many tokens of `show_shares` and of `hold_gradients_back` live.
  int share_depth_ = 0;
  int no_sync_depth_ = 0;
  int busy_depth_ = 0;
};

}  // namespace twinmem::detail
