#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <twinmem/runtime/stateful_tensor_manager.h>
#include <twinmem/stateful_tensor/moves.h>

namespace twinmem {

/// A stateful tensor for a loop that owns its shards and collectives. It remembers the whole tensor
/// that it began as, while its payload is either that or one rank's shard of it.
class TWINMEM_API ShardedTensor final : public StatefulTensor {
 public:
  /// Starts whole.
  explicit ShardedTensor(const at::Tensor& whole, std::string name = "",
                         std::optional<TensorState> state = std::nullopt,
                         TensorKind kind = TensorKind::Other);

  [[nodiscard]] const std::vector<std::int64_t>& origin_shape() const { return origin_shape_; }
  [[nodiscard]] std::int64_t origin_numel() const { return origin_numel_; }
  [[nodiscard]] c10::ScalarType origin_dtype() const { return origin_dtype_; }
  [[nodiscard]] bool is_sharded() const { return is_sharded_; }
  /// For a loop that cuts and joins payloads in its own way, with `payload_reset`.
  void set_sharded(bool is_sharded) { is_sharded_ = is_sharded; }

  /// Keeps only the `rank`-th of `ranks` equal, flat parts. Zeros pad the last ones.
  void shard(int rank, int ranks);
  /// Adopts `gathered`, all ranks' shards in a row, as the whole tensor. It makes no copy unless it
  /// has padding to drop.
  void unshard(const at::Tensor& gathered);

 private:
  std::vector<std::int64_t> origin_shape_;
  std::int64_t origin_numel_;
  c10::ScalarType origin_dtype_;
  bool is_sharded_ = false;
};

/// A weight and the gradient that a loop has saved for it, which is `Free` while there is none.
class TWINMEM_API ShardedParam {
 public:
  explicit ShardedParam(const at::Tensor& whole, const std::string& name = "");

  [[nodiscard]] const std::shared_ptr<ShardedTensor>& data() const { return data_; }
  [[nodiscard]] const std::shared_ptr<StatefulTensor>& saved_grad() const { return saved_grad_; }

  /// Registers both tensors, or if it throws neither.
  void register_with(StatefulTensorManager& manager) const;
  /// Of both tensors together.
  [[nodiscard]] MemoryUsage memory_usage() const;

 private:
  std::shared_ptr<ShardedTensor> data_;
  std::shared_ptr<StatefulTensor> saved_grad_;
};

}  // namespace twinmem
