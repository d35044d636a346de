#pragma once

#include <filesystem>
#include <vector>

#include <twinmem/runtime/detail/sharding/sharder.h>
#include <twinmem/runtime/sharded_runtime.h>

// Checkpoints of a sharded model. Both calls are collective, need the weights to show their shares,
// and throw on every rank if they fail on one.
namespace twinmem::detail {

void save_shares(Sharder& sharder, RuntimeCore& core, const ModelTensors& model,
                 const std::vector<ShardedState>& state, const std::filesystem::path& folder);
void load_shares(Sharder& sharder, RuntimeCore& core, const ModelTensors& model,
                 const std::vector<ShardedState>& state, const std::filesystem::path& path);

}  // namespace twinmem::detail
