#pragma once

#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include <twinmem/runtime/detail/checkpoint/piece.h>
#include <twinmem/runtime/detail/model/distribution.h>
#include <twinmem/runtime/detail/optim/deferred_updates.h>

// What saving and loading must agree on: how things are named, and which elements a rank holds.
namespace twinmem::detail {

inline constexpr const char* kExtraSection = "extra";

/// An optimizer, as far as the core knows it. The rest of a Python optimizer's state is the
/// binding's to add.
struct OptimizerEntry {
  struct Group {
    std::vector<at::Tensor> weights;
    /// A JSON object. Loading does not look at it.
    std::string settings = "{}";
  };

  /// "optimizer", or "companion" for one that wraps a managed optimizer or lies inside one.
  std::string role = "optimizer";
  /// Its place among those of that role.
  int index = 0;
  /// The package and the class, such as "twinmem AdamW".
  std::string kind;
  std::vector<Group> groups;
  /// Null unless it is one of twinmem's own.
  std::shared_ptr<DeferredUpdates> updates;

  [[nodiscard]] std::string section() const { return text(role, index); }
  /// Where the index describes it, as a JSON pointer.
  [[nodiscard]] std::string pointer() const { return text("/", role, "s/", index); }
};

/// The names that an optimizer's weights are saved under.
struct WeightNames {
  /// For each group, the name of each weight.
  std::vector<std::vector<std::string>> by_group;
  /// The weights that are not in the model. They are saved with the optimizer.
  std::vector<Piece> outsiders;
};

/// The model's tensors, as one rank holds them.
class ModelEntries {
 public:
  /// `ranks` is null for a model that is whole.
  explicit ModelEntries(Distribution* ranks) : ranks_(ranks) {}

  [[nodiscard]] int rank() const { return ranks_ != nullptr ? ranks_->rank() : 0; }
  [[nodiscard]] int ranks() const { return ranks_ != nullptr ? ranks_->ranks() : 1; }

  /// Learns the names of the model's tensors.
  void add(const std::vector<Piece>& model);
  [[nodiscard]] WeightNames name_weights(const OptimizerEntry& optimizer) const;

  /// No value unless `weight` is sharded.
  [[nodiscard]] std::optional<Share> share_of(const at::Tensor& weight) const;
  /// Gives a piece that follows a sharded weight the whole shape, and its place in that.
  [[nodiscard]] Piece placed(Piece piece) const;
  /// The piece for a part of a weight's optimizer state. It is placed already.
  [[nodiscard]] Piece state_piece(const OptimizerEntry& optimizer, const at::Tensor& weight,
                                  const std::string& weight_name, const StatePart& part,
                                  const at::Tensor& values) const;

 private:
  Distribution* ranks_;
  absl::flat_hash_map<TensorKey, std::string> names_;
};

/// The devices whose random state a checkpoint holds, each under its name there.
std::vector<std::pair<std::string, c10::Device>> random_devices(c10::Device runtime_device);

/// The loss scale and its counts as a JSON object, for a checkpoint or a state dict.
TWINMEM_API std::string progress_to_json(const DeferredUpdates& updates);
/// The progress that `updates` should go on from. A loss scale that is not dynamic is a setting, so
/// the saved one is not taken. Throws InvalidArgumentError for another version.
TWINMEM_API Progress progress_from_json(const DeferredUpdates& updates, const std::string& json);

}  // namespace twinmem::detail
