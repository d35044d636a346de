#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

#include <twinmem/runtime/detail/optim/rules/rule.h>

namespace twinmem::detail {

/// A part of a weight's state, and the tensor that holds it.
struct StateTensor {
  StatePart part;
  at::Tensor tensor;
};

/// One weight's optimizer state, in memory or in a file, to be read a little at a time.
struct StateSource {
  /// What it has, each with the dtype that it is stored in.
  StateParts parts;
  /// Fills a flat CPU tensor with a part's items from `first` on, counted in the whole weight.
  std::function<void(const StatePart& part, std::int64_t first, const at::Tensor& items)> read;

  /// State in memory, whose first element is at `begin` in the whole weight.
  static StateSource of(std::vector<StateTensor> tensors, std::int64_t begin);
  /// Null if there is no such part.
  [[nodiscard]] const StatePart* find(std::string_view key) const;
};

/// Gives `targets` the values of `source`. They are the state of `weight`, which starts at `begin`
/// in the whole weight. Adam's state is converted between its forms, and a master that the source
/// lacks is cleared. It takes a few MiB of memory, and moves no managed tensor.
void fill_state(const StateSource& source, std::span<const StateTensor> targets,
                const at::Tensor& weight, std::int64_t begin);

}  // namespace twinmem::detail
