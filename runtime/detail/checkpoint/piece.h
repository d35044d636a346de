#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include <twinmem/runtime/runtime.h>

namespace twinmem::detail {

inline constexpr const char* kModelSection = "model";

/// What this process holds of a tensor in a checkpoint: all of it, or one range of its elements.
struct Piece {
  std::string section;
  /// Several if the tensor is tied.
  std::vector<std::string> names;
  at::Tensor values;
  /// The shape of the whole tensor.
  std::vector<std::int64_t> shape;
  /// The row-major position of the first of `values` in the whole tensor.
  std::int64_t begin = 0;
  /// A tensor that all ranks have, such as the weight that this is state of. If that is sharded,
  /// `values` are this rank's share, and `ModelEntries::placed` sets `shape` and `begin`.
  at::Tensor follows;
};

/// The weights and the buffers. The names of one and the same tensor are in one piece.
std::vector<Piece> model_pieces(const ModelTensors& model);

/// Throws unless the piece has a name and lies within its tensor.
void check_piece(const Piece& piece);

}  // namespace twinmem::detail
