#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include <twinmem/runtime/detail/sharding/buffer.h>
#include <twinmem/runtime/detail/sharding/weights.h>

namespace twinmem::detail {

enum class Phase : std::uint8_t { Forward, Backward };

/// Foresees which chunks a phase needs next, from the order in which it needed them the last time.
class ChunkOrder {
 public:
  explicit ChunkOrder(std::vector<int> guess) : known_(std::move(guess)), count_(known_.size()) {}

  /// Notes a need, and returns the chunks that followed it, up to `most`.
  std::vector<int> advance(int chunk, std::size_t most);
  void end_phase();

 private:
  std::vector<int> known_;
  std::vector<int> seen_;
  std::size_t count_;
  std::size_t next_ = 0;
};

/// The chunks that this rank has gathered or is gathering. Calls need the Lock and OwnOps.
class Gathers {
 public:
  /// A chunk's buffer, and who needs it.
  struct Gathered {
    std::unique_ptr<Buffer> buffer;
    bool launched = false;
    /// The weights point into the buffer.
    bool bound = false;
    int holds = 0;
    int writers = 0;
    std::int64_t needed_in = -1;
    std::int64_t touched_at = 0;
    /// The weights that were written in the buffer, and whose shares lack that write so far.
    std::vector<const ShardedWeight*> written;
  };

  /// Chunks are gathered ahead while they and the one in use take at most `window_bytes`, which
  /// must
  /// be the same on all ranks.
  Gathers(BufferHome& home, const ShardedWeights& model, bool keep_gathered,
          std::int64_t window_bytes);
  ~Gathers();
  Gathers(const Gathers&) = delete;
  Gathers& operator=(const Gathers&) = delete;

  [[nodiscard]] bool whole(int chunk) const { return gathered_[chunk] && gathered_[chunk]->bound; }
  /// Whether this phase has needed the chunk before, and it is still whole.
  [[nodiscard]] bool current(int chunk) const;
  /// Makes buffers for `chunk` and for those that will follow, and returns the ones to gather. What
  /// can fail for lack of memory fails here, before other ranks count on this one.
  std::vector<int> prepare(int chunk, Phase phase);
  /// Takes part in the all-gather of `chunk`, for this rank or for another.
  void launch(int chunk);
  /// Takes part in it for other ranks alone, whatever this one has prepared.
  void lend(int chunk);
  /// Makes the weights of a prepared and launched chunk whole.
  void bind(int chunk);
  std::shared_ptr<Gathered> hold(const ShardedWeight& weight, bool write);
  static void unhold(Gathered& gathered, bool write);

  /// Brings the shares up to date with what was written to whole weights.
  void write_back();
  /// Drops the chunks that nobody holds, except for the most recently used ones.
  void trim();
  void end_phase(Phase phase);
  void drop_all(bool keep_frozen);
  void drop_unlaunched();
  /// Ranks that have used other weights foresee other chunks, and would then ask at other times.
  /// After this, `restart_if_due` forgets all that this rank has gathered and learned.
  void plan_restart() { restart_due_ = true; }
  [[nodiscard]] bool restart_due() const { return restart_due_; }
  /// It waits for a moment at which no chunk is held.
  void restart_if_due();
  /// Waits for the collectives in flight, so that their buffers can be evicted.
  void release_pins();

 private:
  std::unique_ptr<Buffer> fill(int chunk);
  void all_gather(int chunk, Buffer& buffer);
  void drop(int chunk);

  BufferHome& home_;
  const ShardedWeights& model_;
  bool keep_gathered_;
  std::int64_t window_bytes_;
  std::vector<std::shared_ptr<Gathered>> gathered_;
  /// The chunks that have a buffer.
  std::vector<int> present_;
  std::array<ChunkOrder, 2> orders_;
  std::size_t ahead_;
  bool restart_due_ = false;
  std::int64_t phase_number_ = 0;
  std::int64_t touches_ = 0;
};

}  // namespace twinmem::detail
