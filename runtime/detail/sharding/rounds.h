#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <twinmem/runtime/detail/sharding/gathers.h>
#include <twinmem/runtime/detail/sharding/rank_group.h>
#include <twinmem/runtime/detail/sharding/reductions.h>
#include <twinmem/runtime/detail/sharding/routine.h>

// Note [Rounds between ranks]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~
// NCCL needs every rank to issue the same collectives in the same order. Models do not promise to
// take the same path on each rank: one may skip a layer, or choose other experts. So the ranks
// agree on each collective before any issues it, in *rounds*.
//
// In a round each rank *posts* what it needs through the process group's store: chunks to gather,
// and buckets of gradients that it has filled. Every rank reads all posts, and issues all the
// collectives that were asked for, in one order. A rank takes part in a gather that it does not
// need, and drops the result.
//
// A *stop* is a place where all ranks must be together: the end of a backward pass, a step, a norm.
// A rank that has reached one posts its name, and goes on serving the others' requests, round after
// round, until all are at a stop. If the names differ, every rank throws an error that lists them.
//
//     round   rank 0               rank 1               all ranks issue
//     1       gather A             gather A             all-gather A
//     2       stop: end forward    gather B             all-gather B
//     3       stop: end forward    stop: end forward    nothing, and both go on
//
// A round holds the launching thread and never a stream. It gives up the Lock while it waits, and
// keeps the engine's `Turn`, so that no other thread starts a round in between.
//
// A rank that waits in a collective of the user's serves nobody. So what a rank asks for depends on
// its ops alone, and never on its limits: ranks that take one path then make the same rounds.
namespace twinmem::detail {

inline constexpr const char* kStepping = "stepping the optimizer";

/// Agrees with the other ranks on each collective, and issues it. See Note [Rounds between ranks].
/// Calls need the Lock and OwnOps.
class Rounds {
 public:
  /// `drop_pass` gives up the running backward pass. It is called before the ranks throw together.
  Rounds(BufferHome& home, const ShardedWeights& model, Gathers& gathers, Reductions& reductions,
         bool same_path, std::function<void()> drop_pass)
      : home_(home),
        group_(home.group),
        model_(model),
        gathers_(gathers),
        reductions_(reductions),
        drop_pass_(std::move(drop_pass)) {
    if (same_path && group_.size() > 1) routine_.emplace();
  }

  [[nodiscard]] bool on_same_path() const { return routine_.has_value(); }

  /// Errors name the weight that each rank used last.
  void note_use(const ShardedWeight& weight) { last_used_ = &weight; }
  /// The next round tells the others that this rank's backward pass failed.
  void note_failed_pass() { pass_failed_ = true; }

  /// Makes one round, which asks for these chunks and offers the buckets that are full.
  void request(std::vector<int> chunks);
  /// Waits until every rank is at the stop `doing`, and returns the `note` of each.
  std::vector<std::string> meet(const std::string& doing, const std::string& note);
  /// Waits until no rank is left inside a forward pass. The others may be at any stop.
  void end_forward();
  /// Waits until every rank has ended its backward pass. `synced` is false under `no_sync`.
  void end_backward(bool synced);

 private:
  struct Post;

  std::vector<Post> round(Post own);
  std::vector<Post> exchange(Post own);
  void stand_in(const std::vector<Errand>& errands);
  void check_same_path(const std::vector<Post>& posts);
  std::vector<Post> stop(const Post& own);
  void check_passes(const std::vector<Post>& posts);
  [[noreturn]] void fail_apart(const std::vector<Post>& posts);

  BufferHome& home_;
  RankGroup& group_;
  const ShardedWeights& model_;
  Gathers& gathers_;
  Reductions& reductions_;
  std::function<void()> drop_pass_;
  /// Only with `same_path`.
  std::optional<Routine> routine_;
  const ShardedWeight* last_used_ = nullptr;
  bool pass_failed_ = false;
  /// Since the last stop, some ranks have gathered alone what all were expected to.
  bool out_of_step_ = false;
};

}  // namespace twinmem::detail
