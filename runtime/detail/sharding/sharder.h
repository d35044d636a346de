#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/runtime/detail/sharding/gathers.h>
#include <twinmem/runtime/detail/sharding/reductions.h>

namespace twinmem::detail {

/// Keeps the ranks of one sharded runtime in step. Calls need the Lock.
///
/// NCCL needs every rank to issue the same collectives in the same order, and models do not promise
/// to take the same path on each. So the ranks go in rounds: each posts what it needs, and then all
/// issue everything that was posted. A rank that has reached a stop, such as the end of a backward
/// pass, goes on posting empty requests, and so serving the others, until all have reached one. If
/// the stops differ, every rank throws. A round holds the launching thread and never a stream.
class Sharder final : public PinHolder, public std::enable_shared_from_this<Sharder> {
 public:
  /// The Parameters must hold their shares, managed by `core`. They are left whole.
  static std::shared_ptr<Sharder> create(std::shared_ptr<RuntimeCore> core,
                                         std::unique_ptr<RankGroup> group,
                                         std::unique_ptr<ShardedWeights> model, bool keep_gathered);
  ~Sharder() override;

  /// Makes `weight` whole until the token is dropped, which any thread may do.
  std::shared_ptr<void> gather(ShardedWeight& weight, Access access);
  /// Waits until every rank is at the stop `doing`, and returns the `note` of each.
  std::vector<std::string> meet(const std::string& doing, const std::string& note = "");
  /// The same, but it throws if a rank holds gradients back.
  void meet_with_gradients(const std::string& doing);
  /// Waits until no rank is left inside a forward pass. The others may be at any stop.
  void end_forward();

  /// Has each Parameter show its share, or its whole shape again. Calls nest.
  void show_shares(bool only_trained_change);
  void show_whole();
  [[nodiscard]] bool showing_shares() const { return share_depth_ > 0; }
  /// Gives up every whole chunk, and the gradients that are not reduced yet.
  void drop_chunks();
  /// Drops a gradient that `no_sync` has held back.
  void forget_gradient(const ShardedWeight& weight) { reductions_.forget(weight); }
  [[nodiscard]] bool holds_gradients_back() { return !in_pass_ && reductions_.held_back(); }

  /// All ranks' `share`s of a tensor shaped like `weight`, joined on the CPU. It is a collective.
  at::Tensor assemble(const ShardedWeight& weight, const at::Tensor& share);
  /// Gives every rank the weights of rank 0, whose whole values `originals` are.
  void broadcast_weights(const std::vector<at::Tensor>& originals);

  [[nodiscard]] RankGroup& group() { return *group_; }
  [[nodiscard]] ShardedWeights& model() { return *model_; }
  [[nodiscard]] BufferHome& home() { return home_; }

  /// How many `no_sync` scopes are open.
  int no_sync_depth = 0;

 private:
  struct Post;
  class Busy;

  Sharder(std::shared_ptr<RuntimeCore> core, std::unique_ptr<RankGroup> group,
          std::unique_ptr<ShardedWeights> model, bool keep_gathered);
  void watch(ShardedWeight& weight);
  void follow_pass();
  void take_gradient(ShardedWeight& weight, const at::Tensor& gradient);
  void set_gradient(ShardedWeight& weight, const at::Tensor& values);
  void cut_assigned_gradients();
  void end_pass();
  void drop_pass();

  std::vector<Post> round(Post own);
  std::vector<Post> stop(const Post& own);
  void check_passes(const std::vector<Post>& posts);
  [[noreturn]] void fail_apart(const std::vector<Post>& posts);
  bool release_spare_pins() override;

  std::shared_ptr<RuntimeCore> core_;
  std::unique_ptr<RankGroup> group_;
  std::unique_ptr<ShardedWeights> model_;
  BufferHome home_;
  Gathers gathers_;
  Reductions reductions_;
  PinHolder* next_pin_holder_;
  /// For each weight, what diverts its gradients.
  std::vector<std::shared_ptr<void>> watches_;
  const ShardedWeight* last_used_ = nullptr;
  std::weak_ptr<void> pass_;
  bool in_pass_ = false;
  bool pass_failed_ = false;
  bool only_trained_change_ = false;
  int share_depth_ = 0;
  int busy_depth_ = 0;
};

}  // namespace twinmem::detail
