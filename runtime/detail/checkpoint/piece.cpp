#include <absl/container/flat_hash_map.h>
#include <c10/util/accumulate.h>

#include <twinmem/runtime/detail/checkpoint/piece.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/torch/internals.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {

std::vector<Piece> model_pieces(const ModelTensors& model) {
  std::vector<Piece> pieces;
  absl::flat_hash_map<TensorKey, std::size_t> places;
  for (const auto* list : {&model.weights, &model.buffers}) {
    for (const auto& [name, tensor] : *list) {
      if (!tensor.defined()) fail<InvalidArgumentError>(name, " is no tensor");
      const auto [place, is_new] = places.try_emplace(key_of(tensor), pieces.size());
      if (is_new) pieces.push_back({kModelSection, {}, tensor, tensor.sizes().vec(), 0, tensor});
      pieces[place->second].names.push_back(name);
    }
  }
  return pieces;
}

void check_piece(const Piece& piece) {
  if (piece.names.empty()) fail<InvalidArgumentError>("a tensor in a checkpoint needs a name");
  if (!piece.values.defined() || !piece.values.is_meta()) {
    check_dense(piece.values, text("a checkpoint of ", piece.names[0]).c_str());
  }
  if (piece.begin < 0 || piece.begin + piece.values.numel() > c10::multiply_integers(piece.shape)) {
    fail<InvalidArgumentError>("a shard of ", piece.names[0], " lies outside the tensor");
  }
}

}  // namespace twinmem::detail
