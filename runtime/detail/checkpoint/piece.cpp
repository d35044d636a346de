#include <absl/container/flat_hash_map.h>
#include <c10/util/accumulate.h>

#include <twinmem/runtime/detail/checkpoint/piece.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {

void add_pieces(std::vector<Piece>& pieces, const std::string& section,
                const std::vector<NamedTensor>& tensors) {
  absl::flat_hash_map<const c10::TensorImpl*, std::size_t> places;
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.defined()) fail<InvalidArgumentError>(name, " is no tensor");
    const auto [place, is_new] = places.try_emplace(tensor.unsafeGetTensorImpl(), pieces.size());
    if (is_new) pieces.push_back({section, {}, tensor, tensor.sizes().vec()});
    pieces[place->second].names.push_back(name);
  }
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
