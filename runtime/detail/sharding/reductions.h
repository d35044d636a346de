#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include <twinmem/runtime/detail/sharding/buffer.h>
#include <twinmem/runtime/detail/sharding/weights.h>

namespace twinmem::detail {

/// A rank's notice that it has filled a bucket: the chunk, and which of its weights have a
/// gradient.
using Offer = std::pair<int, std::vector<bool>>;

/// Collects whole gradients in buckets, a chunk each, and reduce-scatters them into `.grad`.
///
/// The n-th buckets that the ranks offer for a chunk are reduced together, and a rank that has
/// ended its backward pass offers zeros. So what is summed with what depends on each rank's order
/// of gradients alone, never on timing or limits. Calls need the Lock and OwnOps.
class Reductions {
 public:
  /// Makes a tensor without values that can become a weight's `.grad`.
  using NewGradient = std::function<at::Tensor(ShardedWeight&)>;

  Reductions(BufferHome& home, const ShardedWeights& model, NewGradient new_gradient)
      : home_(home), model_(model), new_gradient_(std::move(new_gradient)) {}

  void begin_pass();
  /// With `reduce`, buckets that are full, or have been open for long, become offers.
  void add(ShardedWeight& weight, const at::Tensor& gradient, bool reduce);
  void offer_all();
  [[nodiscard]] bool has_offers() const { return !offers_.empty(); }
  std::vector<Offer> take_offers() { return std::exchange(offers_, {}); }

  void note_offers(int rank, const std::vector<Offer>& offers);
  /// Starts every reduction that no longer waits for a rank.
  void launch(const std::vector<bool>& rank_has_ended);
  /// Takes part in the other ranks' reduction of `chunk`, and drops the result.
  void lend_zeros(int chunk);
  /// Brings reductions into `.grad`, oldest first, until `left` are in flight.
  void finish(std::size_t left = 0);

  /// A weight with a gradient that `no_sync` has held back, if there is one.
  const ShardedWeight* held_back();
  void forget(const ShardedWeight& weight);
  void discard();
  /// Waits for the collectives in flight, so that their buffers can be evicted.
  void release_pins();

 private:
  struct Bucket {
    int chunk = 0;
    c10::ScalarType type = c10::kFloat;
    std::unique_ptr<Buffer> buffer;
    std::vector<bool> filled;
    /// Which of those gradients the running backward pass has added to.
    std::vector<bool> arrived;
  };

  [[nodiscard]] Bucket new_bucket(int chunk) const;
  void offer(std::size_t open_index);
  void launch_chunk(int chunk, bool own, const std::vector<bool>& any);
  void deliver(const Bucket& bucket);
  void forget_cleared();

  BufferHome& home_;
  const ShardedWeights& model_;
  NewGradient new_gradient_;
  /// Each in the order in which its buckets came.
  std::vector<Bucket> open_;
  std::vector<Bucket> offered_;
  std::deque<Bucket> flying_;
  std::vector<Offer> offers_;
  /// By chunk and rank, the offers that are not reduced yet. It is the same on every rank.
  std::map<int, std::vector<std::deque<std::vector<bool>>>> waiting_;
};

}  // namespace twinmem::detail
