#include <optional>

#include <twinmem/runtime/detail/checkpoint/reader.h>
#include <twinmem/runtime/detail/checkpoint/writer.h>
#include <twinmem/runtime/detail/sharding/saving.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem::detail {
namespace {

/// With `writing`, what all ranks hold alike is left to the first, and empty shares are left out.
std::vector<Piece> pieces_of(Sharder& sharder, const ModelTensors& model,
                             const std::vector<ShardedState>& state, bool writing) {
  std::vector<Piece> pieces;
  const auto add = [&](Piece piece, const ShardedWeight* weight) {
    if (weight != nullptr) {
      piece.shape = weight->sizes;
      piece.begin = weight->begin;
    }
    const bool own = weight != nullptr ? weight->end > weight->begin : sharder.group().rank() == 0;
    if (own || !writing) pieces.push_back(std::move(piece));
  };
  std::vector<Piece> of_model;
  add_pieces(of_model, kModelSection, model.weights);
  add_pieces(of_model, kModelSection, model.buffers);
  for (const Piece& piece : of_model) add(piece, sharder.model().find(piece.values));
  for (const auto& [name, tensor, parameter] : state) {
    const ShardedWeight* weight = sharder.model().find(parameter);
    if (!tensor.defined()) fail<InvalidArgumentError>("the state ", name, " has no tensor");
    if (parameter.defined() && weight == nullptr) {
      fail<InvalidArgumentError>("the weight of the state ", name, " is not of this runtime");
    }
    if (weight != nullptr && tensor.numel() != weight->end - weight->begin) {
      fail<InvalidArgumentError>("the state ", name, " must have the ", weight->end - weight->begin,
                                 " elements of this rank's share of ", weight->name);
    }
    add({"state", {name}, tensor, tensor.sizes().vec()}, weight);
  }
  return pieces;
}

}  // namespace

void save_shares(Sharder& sharder, RuntimeCore& core, const ModelTensors& model,
                 const std::vector<ShardedState>& state, const std::filesystem::path& folder) {
  const std::string doing = "saving a checkpoint";
  RankGroup& group = sharder.group();
  std::optional<CheckpointWriter> writer;
  group.agree(doing, [&] {
    core.quiesce("save");
    if (group.rank() == 0) writer.emplace(folder);
  });
  const std::string id = group.exchange(writer ? writer->id() : "none", doing).front();
  std::string index;
  group.agree(doing, [&] {
    index =
        CheckpointWriter::write(folder, id, group.rank(), pieces_of(sharder, model, state, true));
  });
  const std::vector<std::string> indices = group.exchange(index, doing);
  group.agree(doing, [&] {
    if (writer) writer->commit(indices, "null");
  });
}

void load_shares(Sharder& sharder, RuntimeCore& core, const ModelTensors& model,
                 const std::vector<ShardedState>& state, const std::filesystem::path& path) {
  const std::string doing = "loading a checkpoint";
  std::optional<CheckpointReader> reader;
  std::vector<Piece> pieces;
  sharder.group().agree(doing, [&] {
    core.quiesce("load");
    pieces = pieces_of(sharder, model, state, false);
    reader.emplace(path).check(pieces, state.empty());
  });
  sharder.group().agree(doing, [&] {
    for (const Piece& piece : pieces) {
      // An optimizer that keeps more precision than the weights must hear of the write.
      const auto writing = state.empty() ? core.use({piece.values}, true) : nullptr;
      reader->read({piece});
    }
  });
}

}  // namespace twinmem::detail
