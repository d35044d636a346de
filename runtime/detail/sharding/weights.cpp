#include <algorithm>
#include <numeric>

#include <absl/strings/str_join.h>

#include <twinmem/runtime/detail/model/open_runtimes.h>
#include <twinmem/runtime/detail/sharding/layout.h>
#include <twinmem/runtime/detail/sharding/weights.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {
namespace {

void check_no_overlap(const std::vector<ShardedWeight>& weights) {
  const auto begin_of = [](const at::Tensor& t) { return t.storage_offset() * t.element_size(); };
  absl::flat_hash_map<StorageKey, std::vector<const ShardedWeight*>> by_storage;
  for (const ShardedWeight& weight : weights) {
    const at::Tensor& own = weight.parameter;
    auto& neighbours = by_storage[storage_key(own)];
    for (const ShardedWeight* neighbour : neighbours) {
      const at::Tensor& other = neighbour->parameter;
      if (begin_of(own) < begin_of(other) + extent_bytes(other) &&
          begin_of(other) < begin_of(own) + extent_bytes(own)) {
        fail<InvalidArgumentError>(neighbour->name, " and ", weight.name,
                                   " are two Parameters on the same memory, which cannot be "
                                   "sharded. Tie them by assigning one Parameter to both");
      }
    }
    neighbours.push_back(&weight);
  }
}

}  // namespace

at::Tensor ShardedWeight::share_in(const at::Tensor& chunk_elements) const {
  return chunk_elements.slice(0, offset + begin, offset + end);
}

at::Tensor ShardedWeight::whole_in(const at::Tensor& chunk_elements) const {
  return chunk_elements.slice(0, offset, offset + numel).view(sizes);
}

at::Tensor ShardedWeight::share_of(const at::Tensor& values) const {
  return values.reshape({-1}).slice(0, begin, end);
}

c10::ScalarType ShardedWeight::gradient_type() const {
  const c10::ScalarType own = parameter.scalar_type();
  return parameter.requires_grad() ? parameter.grad_dtype().value_or(own) : own;
}

void ShardedWeight::seal() const {
  seal_storage(
      whole.storage(),
      text(name, " is sharded over the ranks, so only a PyTorch op can read it. For its memory, ",
           "enter the runtime's use(); for a copy of the model, call its whole_state_dict()"));
}

void ShardedWeight::unseal() const {
  unseal_storage(whole.storage());
}

ShardedWeights::ShardedWeights(const std::vector<NamedTensor>& named, int rank, int ranks,
                               std::optional<std::int64_t> wanted_chunk_bytes, bool whole_blocks)
    : ranks_(ranks), whole_blocks_(whole_blocks) {
  std::vector<LayoutItem> items;
  for (const auto& [name, tensor] : named) {
    if (!tensor.defined() || !tensor.is_meta() || tensor.layout() != c10::kStrided) {
      check_dense(tensor, text("sharding ", name).c_str());
    }
    if (locate(tensor) || gatherer_of(tensor)) {
      fail<StateError>(name, " is already managed. Close its runtime first");
    }
    if (tensor.numel() == 0 || !indices_.emplace(key_of(tensor), weights.size()).second) {
      continue;
    }
    weights.push_back({.name = name,
                       .parameter = tensor,
                       .sizes = tensor.sizes().vec(),
                       .strides = tensor.strides().vec(),
                       .numel = tensor.numel()});
    // Frozen weights keep to themselves, so that no reduction carries them along.
    items.push_back(
        {static_cast<std::int64_t>(tensor.nbytes()),
         2 * static_cast<int>(tensor.scalar_type()) + (tensor.requires_grad() ? 1 : 0)});
  }
  check_no_overlap(weights);

  const Layout layout = plan_layout(items, ranks, wanted_chunk_bytes, whole_blocks);
  chunk_bytes = layout.chunk_bytes;
  for (const ChunkLayout& planned : layout.chunks) {
    const ShardedWeight& first = weights[planned.items.front()];
    Chunk& chunk = chunks.emplace_back(
        Chunk{text("the chunk from ", first.name), first.parameter.scalar_type(), planned.bytes});
    for (std::size_t place = 0; place < planned.items.size(); ++place) {
      ShardedWeight& weight = weights[planned.items[place]];
      weight.chunk = static_cast<int>(chunks.size()) - 1;
      weight.place = place;
      weight.offset = planned.offsets_bytes[place] / weight.parameter.element_size();
      std::tie(weight.begin, weight.end) = range_of(weight, rank);
      for (int other = 1; other < ranks; ++other) {
        const std::int64_t cut = range_of(weight, other).first;
        if (cut < weight.numel) weight.granule = std::gcd(weight.granule, cut);
      }
      chunk.weights.push_back(&weight);
    }
  }
}

const ShardedWeight* ShardedWeights::find(const at::Tensor& parameter) const {
  const auto found = indices_.find(key_of(parameter));
  return found != indices_.end() ? &weights[found->second] : nullptr;
}

std::pair<std::int64_t, std::int64_t> ShardedWeights::range_of(const ShardedWeight& weight,
                                                               int rank) const {
  const Chunk& chunk = chunks[weight.chunk];
  const auto part = chunk.bytes / ranks_ / static_cast<std::int64_t>(c10::elementSize(chunk.type));
  return {std::clamp<std::int64_t>(rank * part - weight.offset, 0, weight.numel),
          std::clamp<std::int64_t>((rank + 1) * part - weight.offset, 0, weight.numel)};
}

std::string ShardedWeights::describe() const {
  std::string lines = whole_blocks_ ? "the option whole_blocks\n" : "";
  for (const ShardedWeight& weight : weights) {
    lines += text(weight.name, " [", absl::StrJoin(weight.sizes, ", "), "] of ",
                  c10::toString(chunks[weight.chunk].type),
                  weight.parameter.requires_grad() ? "" : ", frozen,",
                  weight.parameter.is_meta() ? " on the meta device" : "", " in chunk ",
                  weight.chunk, "\n");
  }
  return lines;
}

}  // namespace twinmem::detail
