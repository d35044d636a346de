#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/functional/function_ref.h>
#include <nlohmann/json.hpp>

#include <twinmem/runtime/detail/checkpoint/stored_state.h>

namespace twinmem::detail {

/// What `Restoration::add_optimizer` found, by group.
struct SavedOptimizer {
  std::vector<std::vector<std::string>> names;
  /// Each a JSON object.
  std::vector<std::string> settings;
  /// One key of a weight's state that the core will not restore, or empty.
  std::string other_key;
  /// If a stock optimizer takes over the state of one of twinmem's: by name, the step count of each
  /// weight that has state. `Restoration::add_moments` gives the moments.
  std::optional<std::map<std::string, std::int64_t>> converted_steps;
};

/// What one rank takes out of a checkpoint. Each `add` checks at once and throws
/// InvalidArgumentError, but nothing changes before every rank has added all. It is exported for
/// the Python binding alone.
class TWINMEM_API Restoration {
 public:
  Restoration(RuntimeCore& runtime, Distribution* ranks, const std::filesystem::path& path);

  [[nodiscard]] CheckpointReader& reader() { return reader_; }
  /// How many optimizers of a role the checkpoint has.
  [[nodiscard]] std::size_t optimizer_count(const std::string& role) const;

  /// With `convert`, floating-point tensors may be stored in another such type. Call it before
  /// `add_optimizer`, which goes by these names.
  void add_model(const std::vector<Piece>& pieces, bool convert);
  /// The caller restores the optimizers' masters itself, so they need not hear of the new weights.
  void keep_masters() { masters_kept_ = true; }
  void add(const std::vector<Piece>& pieces);
  /// Only checks pieces whose memory comes later. They may be on the meta device.
  void check(const std::vector<Piece>& pieces);
  /// It does nothing if another number of ranks wrote the checkpoint.
  void add_random_state();
  /// Checks the kind and the groups, and adds all state of one of twinmem's own.
  SavedOptimizer add_optimizer(const OptimizerEntry& optimizer);
  /// Fills a stock optimizer's two moments. See `SavedOptimizer::converted_steps`.
  void add_moments(const at::Tensor& weight, const at::Tensor& first, const at::Tensor& second);
  /// Replaces each reference to a tensor of one element in `json` by its value.
  std::string with_numbers(const OptimizerEntry& optimizer, const std::string& json);

  /// `work` finds memory. It runs once all checks have passed, and may `add` what it has found.
  void on_reserve(std::function<void()> work) { reserving_.push_back(std::move(work)); }
  /// `work` runs once all pieces are read. It should not fail.
  void on_finish(std::function<void()> work) { finishing_.push_back(std::move(work)); }
  /// Runs `work`, and takes an exception about JSON in it for damage to the index.
  void understand(absl::FunctionRef<void()> work) const;

  void reserve();
  void read();

 private:
  std::vector<std::string> match_groups(const nlohmann::json& saved, const WeightNames& names,
                                        bool converted) const;
  void add_state(const OptimizerEntry& optimizer, const at::Tensor& weight, const std::string& name,
                 const nlohmann::json& pairs, bool converted, SavedOptimizer& found);
  void resolve_numbers(const std::string& section, nlohmann::json& node);
  at::Tensor read_now(const std::string& section, const std::string& name);

  RuntimeCore& runtime_;
  ModelEntries model_;
  CheckpointReader reader_;
  nlohmann::json description_;
  std::vector<Piece> model_pieces_;
  std::vector<Piece> pieces_;
  /// The weights whose state in one of twinmem's optimizers is restored with them.
  absl::flat_hash_set<TensorKey> with_state_;
  /// By weight, what `add_moments` reads.
  absl::flat_hash_map<TensorKey, StoredState> for_stock_;
  bool masters_kept_ = false;
  std::vector<std::function<void()>> reserving_;
  std::vector<std::function<void()>> finishing_;
};

/// The one way in which a checkpoint is loaded, from C++ or from Python. `plan` says what to take.
///
/// With `ranks` it is collective, and the weights show their shares meanwhile. Every rank checks,
/// then finds memory, then reads. The ranks agree after each of these stages, so nothing is written
/// on any rank unless the first two have passed on all.
TWINMEM_API void load_checkpoint(RuntimeCore& runtime, Distribution* ranks,
                                 const std::filesystem::path& path,
                                 absl::FunctionRef<void(Restoration&)> plan);

}  // namespace twinmem::detail
