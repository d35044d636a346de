#pragma once

#include <memory>

#include <twinmem/runtime/detail/sharding/sharder.h>
#include <twinmem/runtime/sharded_runtime.h>

namespace twinmem::detail {

struct Sharded {
  std::shared_ptr<Runtime> local;
  std::shared_ptr<Sharder> sharder;
  int ranks_on_host = 1;
  /// While it lives, PyTorch keeps to this rank's part of the cores.
  std::shared_ptr<void> thread_limit;
};

/// Cuts the model into shares, and puts this rank's under a runtime. If it fails on any rank it
/// throws on all, and the model is as it was. With `filled_later`, tensors on the meta device get
/// memory without values.
Sharded shard_model(const ModelTensors& model, std::unique_ptr<RankGroup> group,
                    ManageOptions options, const Sharding& sharding, bool filled_later);

}  // namespace twinmem::detail
