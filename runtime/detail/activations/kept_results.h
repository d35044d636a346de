#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include <twinmem/placement/detail/keeping.h>
#include <twinmem/runtime/detail/activations/forward_scope.h>
#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/runtime/detail/torch/costly_ops.h>

// Note [Kept results]
// ~~~~~~~~~~~~~~~~~~~
// Activation checkpointing runs a *region* of the forward again in backward. twinmem can keep the
// result of a costly op in it, and hand that back when the op is repeated. All else of the
// recomputation runs as usual, so autograd and the model see no difference.
//
// Finding the region (regions.cpp). A non-reentrant checkpoint installs saved-tensor hooks around
// it, and recomputes inside the unpacking of a tensor that was saved there. A reentrant one runs it
// without gradients, saves its inputs afterwards, and recomputes in the node that unpacks those. In
// both cases a saved tensor leads from the recomputation back to its own region.
//
// Deciding (this file). A *site* is one op of the model, known by its unit and its place there.
//
// 1. A new site is *tried*: both runs are timed, and a checksum of each result is taken. Only a
//    site whose two results were the same can be kept. That rules out regions which are never
//    recomputed, and those which are recomputed differently, as under spectral normalisation.
// 2. Between iterations, `choose_kept` picks sites by the time that they save and the room left.
// 3. The result of a chosen site is copied, since a custom kernel can overwrite it unseen. The copy
//    is an activation of the engine, which may move it or, when memory is short, drop it.
//
// A result is not handed back if a weight was written since, or if the random generator stands
// elsewhere than it did. The op's input may then differ from the first time.
namespace twinmem::detail {

/// One runtime's sites. `run_first` and `run_again` take the Lock, and the other calls need it.
class KeptResults : public std::enable_shared_from_this<KeptResults> {
  struct Site;
  struct Trial;

 public:
  /// What the forward leaves for the recomputation of one op. Any thread may drop it.
  struct Record {
    ~Record();

    std::weak_ptr<KeptResults> owner;
    std::shared_ptr<Site> site;
    std::int64_t bytes = 0;
    std::int64_t weights_version = 0;
    std::uint64_t random_position = 0;
    std::weak_ptr<Trial> trial;
    /// Empty unless the results are kept.
    Stack results;
  };

  explicit KeptResults(Engine& engine) : engine_(&engine) {}

  /// Runs an op of a region's forward. The result is null for an op that is never kept.
  std::unique_ptr<Record> run_first(CostlyOp& op, ForwardScope& scope);
  /// Runs the op that repeats it, or answers that with the kept results.
  static void run_again(CostlyOp& op, Record& record);

  /// Weights may change, so no result that exists now is to be handed back.
  void forget_results() { ++weights_version_; }
  /// Reads the finished trials and revises the choice. Unless `steady`, it waits for them.
  void end_iteration(bool steady);
  /// See `Activations::stress`.
  void keep_all() { keeps_all_ = true; }
  /// Lets go of the engine.
  void leave();

 private:
  /// Ops of one kind and dtype are taken to reach the same rate.
  using RateKey = std::pair<std::string_view, c10::ScalarType>;

  struct Site {
    enum class Verdict : std::uint8_t { Unknown, Repeats, Differs };

    std::string name;
    RateKey rate_key;
    Verdict verdict = Verdict::Unknown;
    /// The iterations in which it was tried, and the last of them.
    int trial_count = 0;
    std::int64_t tried_in = -1;
    bool chosen = false;
    /// The running iteration's figures, and the largest of any.
    Keepable now;
    Keepable most;
    std::atomic<std::int64_t> live_bytes{0};
  };

  struct Trial {
    explicit Trial(Streams& streams) : laps(streams, Stream::Compute) {}

    std::shared_ptr<Site> site;
    double flops = 0;
    Stopwatch laps;
    /// One for each run, on their way to the CPU.
    std::vector<at::Tensor> checksums;
  };

  std::shared_ptr<Site> site_for(const CostlyOp& op, std::string name);
  std::weak_ptr<Trial> start_trial(const std::shared_ptr<Site>& site, double flops);
  static void run_trial(CostlyOp& op, const std::weak_ptr<Trial>& trial);
  void keep(const CostlyOp& op, Record& record, double flops);
  bool hand_back(CostlyOp& op, Record& record);
  bool read_trials(bool wait);
  void choose();

  Engine* engine_;
  absl::flat_hash_map<std::string, std::shared_ptr<Site>> by_name_;
  /// In the order of their first run.
  std::vector<std::shared_ptr<Site>> sites_;
  std::vector<std::shared_ptr<Trial>> trials_;
  std::map<RateKey, double> flops_per_second_;
  std::int64_t weights_version_ = 0;
  KeepingGrounds chosen_for_;
  /// Results that were dropped. Later choices leave as much room unused.
  std::int64_t dropped_bytes_ = 0;
  bool outdated_ = false;
  bool keeps_all_ = false;
};

}  // namespace twinmem::detail
