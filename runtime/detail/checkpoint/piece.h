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
  /// Of the whole tensor.
  std::vector<std::int64_t> shape;
  /// The row-major position of the first of `values` in the whole tensor.
  std::int64_t begin = 0;
};

/// Adds a piece for each of `tensors`. Names of one and the same tensor share a piece.
void add_pieces(std::vector<Piece>& pieces, const std::string& section,
                const std::vector<NamedTensor>& tensors);
/// Throws unless the piece has a name and lies within its tensor.
void check_piece(const Piece& piece);

}  // namespace twinmem::detail
