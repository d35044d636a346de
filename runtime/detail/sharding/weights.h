#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include <twinmem/runtime/runtime.h>
#include <twinmem/stateful_tensor/detail/torch/internals.h>

namespace twinmem::detail {

/// One weight. Its Parameter shows either `whole` or `share`.
struct ShardedWeight {
  std::string name;
  at::Tensor parameter;
  /// Contiguous, in the true shape. Its storage has memory only while the chunk is gathered.
  at::Tensor whole;
  /// The elements from `begin` to `end`, which this rank owns: an ordinary managed weight.
  at::Tensor share;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  /// See `Share`.
  std::int64_t granule = 0;

  std::vector<std::int64_t> sizes;
  /// As they were before, for giving the model back.
  std::vector<std::int64_t> strides;
  std::int64_t numel = 0;
  int chunk = 0;
  /// Its place among the chunk's weights, and in elements within the chunk.
  std::size_t place = 0;
  std::int64_t offset = 0;

  /// This rank's elements in a buffer of the whole chunk.
  [[nodiscard]] at::Tensor share_in(const at::Tensor& chunk_elements) const;
  [[nodiscard]] at::Tensor whole_in(const at::Tensor& chunk_elements) const;
  /// This rank's elements of a tensor in the true shape.
  [[nodiscard]] at::Tensor share_of(const at::Tensor& values) const;

  /// That of `.grad`, which may be wider than the weight's own.
  [[nodiscard]] c10::ScalarType gradient_type() const;

  /// Takes the memory from `whole`. A raw pointer into it is then an error that says what to do.
  void seal() const;
  void unseal() const;
};

struct Chunk {
  std::string name;
  c10::ScalarType type = c10::kFloat;
  std::int64_t bytes = 0;
  std::vector<ShardedWeight*> weights;
};

/// How a model's weights are cut into chunks, and the chunks into the ranks' parts.
class ShardedWeights {
 public:
  /// Changes no tensor. Throws InvalidArgumentError for a model that cannot be cut.
  ShardedWeights(const std::vector<NamedTensor>& named, int rank, int ranks,
                 std::optional<std::int64_t> wanted_chunk_bytes, bool whole_blocks);
  ShardedWeights(const ShardedWeights&) = delete;
  ShardedWeights& operator=(const ShardedWeights&) = delete;

  /// Null unless `parameter` is one of the weights.
  [[nodiscard]] const ShardedWeight* find(const at::Tensor& parameter) const;
  /// The elements of `weight` that `rank` owns, as a half-open range.
  [[nodiscard]] std::pair<std::int64_t, std::int64_t> range_of(const ShardedWeight& weight,
                                                               int rank) const;
  /// A line for each weight. Ranks whose texts are equal have equal layouts.
  [[nodiscard]] std::string describe() const;

  std::vector<ShardedWeight> weights;
  std::vector<Chunk> chunks;
  std::int64_t chunk_bytes = 0;

 private:
  int ranks_;
  bool whole_blocks_;
  absl::flat_hash_map<TensorKey, std::size_t> indices_;
};

}  // namespace twinmem::detail
