#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <nlohmann/json.hpp>

#include <twinmem/runtime/detail/checkpoint/entries.h>

namespace twinmem::detail {

/// What one rank puts into a checkpoint: tensors, and its part of the index's description of them.
/// It is exported for the Python binding alone.
class TWINMEM_API Draft {
 public:
  Draft(Distribution* ranks, c10::Device device) : model_(ranks), device_(device) {}

  [[nodiscard]] int rank() const { return model_.rank(); }
  /// Call it before `add_optimizer`, which goes by these names.
  void add_model(const std::vector<Piece>& pieces);
  /// Of a piece that follows a tensor, each rank writes its share, or else rank 0 the whole. Any
  /// other piece is this rank's to write.
  void add(const Piece& piece);
  void add_random_state();
  /// Adds the kind and the groups, and all state of one of twinmem's own. Returns the weights'
  /// names, by group.
  std::vector<std::vector<std::string>> add_optimizer(const OptimizerEntry& optimizer);
  /// Whether this rank is the one that describes the state of `weight`.
  [[nodiscard]] bool describes(const at::Tensor& weight) const;
  /// Merges JSON into the description at a JSON pointer. Objects are joined and lists appended.
  void describe(const std::string& pointer, const std::string& json);

  [[nodiscard]] const std::vector<Piece>& pieces() const { return pieces_; }
  [[nodiscard]] const nlohmann::json& description() const { return description_; }

 private:
  [[nodiscard]] bool writes(const at::Tensor& weight) const;
  void add_state(const OptimizerEntry& optimizer, const at::Tensor& weight,
                 const std::string& name);

  ModelEntries model_;
  c10::Device device_;
  std::vector<Piece> pieces_;
  nlohmann::json description_;
};

/// The one way in which a checkpoint is written, from C++ or from Python. `fill` says what goes in.
///
/// With `ranks` it is collective, and the weights show their shares meanwhile. Rank 0 locks the
/// folder, every rank writes its files, and rank 0 commits the index. The ranks agree after each of
/// these stages, so a failure on one throws on all and leaves the last checkpoint as it was.
TWINMEM_API void save_checkpoint(RuntimeCore& runtime, Distribution* ranks,
                                 const std::filesystem::path& folder,
                                 absl::FunctionRef<void(Draft&)> fill);

}  // namespace twinmem::detail
