#pragma once

#include <filesystem>
#include <vector>

#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/runtime/sharded_runtime.h>

// What a C++ program's checkpoint holds. The Python package has its own list, and both go through
// `save_checkpoint` and `load_checkpoint`.
namespace twinmem::detail {

struct Training {
  const ModelTensors& model;
  /// With any, PyTorch's random state is saved and restored too.
  std::vector<optim::Optimizer*> optimizers;
  std::vector<ShardedState> state;
};

void save_training(RuntimeCore& runtime, Distribution* ranks, const std::filesystem::path& folder,
                   const Training& training);
void load_training(RuntimeCore& runtime, Distribution* ranks, const std::filesystem::path& path,
                   const Training& training);

}  // namespace twinmem::detail
