#include <algorithm>
#include <map>

#include <twinmem/runtime/detail/optim/kernels/codes.h>
#include <twinmem/runtime/detail/sharding/layout.h>
#include <twinmem/stateful_tensor/detail/base/rounding.h>

namespace twinmem::detail {
namespace {

/// The search covers one to two times a base size: this share of the model, within these bounds.
constexpr std::int64_t kChunksInModel = 32;
constexpr std::int64_t kLeastBaseBytes = std::int64_t{4} << 10;
constexpr std::int64_t kMostBaseBytes = std::int64_t{64} << 20;
constexpr std::int64_t kSizesTried = 128;
/// A rank's part ends between elements, of which the widest has this many bytes.
constexpr std::int64_t kPartAlignment = 16;
/// A block of the widest weights that twinmem's optimizers take.
constexpr std::int64_t kBlockBytes = kCodeBlock * std::int64_t{sizeof(float)};

/// cuBLAS picks kernels by alignment up to 256 bytes. A cache line serves a small tensor.
std::int64_t alignment_of(const LayoutItem& item, bool whole_blocks) {
  if (item.bytes < 4096) return 64;
  return whole_blocks ? kBlockBytes : 256;
}

Layout pack(std::span<const LayoutItem> items, std::int64_t chunk_bytes, bool whole_blocks) {
  Layout layout{.chunk_bytes = chunk_bytes};
  std::vector<std::int64_t> fills;
  std::map<int, std::size_t> open;
  for (std::size_t i = 0; i < items.size(); ++i) {
    const LayoutItem& item = items[i];
    // An oversized item leaves room for its bias and the like.
    const std::int64_t fill = item.bytes > chunk_bytes ? chunk_bytes - chunk_bytes / 8 : item.bytes;
    if (!open.contains(item.family) || fills[open[item.family]] + fill > chunk_bytes) {
      open[item.family] = fills.size();
      fills.push_back(0);
      layout.chunks.emplace_back();
    }
    ChunkLayout& chunk = layout.chunks[open[item.family]];
    fills[open[item.family]] += fill;
    chunk.items.push_back(i);
    chunk.offsets_bytes.push_back(round_up(chunk.bytes, alignment_of(item, whole_blocks)));
    chunk.bytes = chunk.offsets_bytes.back() + item.bytes;
  }
  for (const ChunkLayout& chunk : layout.chunks) {
    layout.waste_bytes += std::max<std::int64_t>(chunk_bytes - chunk.bytes, 0);
  }
  return layout;
}

Layout search(std::span<const LayoutItem> items, bool whole_blocks) {
  std::int64_t total_bytes = 0;
  for (const LayoutItem& item : items) total_bytes += item.bytes;
  const std::int64_t base =
      std::clamp(total_bytes / kChunksInModel, kLeastBaseBytes, kMostBaseBytes);
  Layout best = pack(items, base, whole_blocks);
  for (std::int64_t step = 1; step <= kSizesTried; ++step) {
    Layout layout = pack(items, base + base * step / kSizesTried, whole_blocks);
    if (layout.waste_bytes < best.waste_bytes) best = std::move(layout);
  }
  return best;
}

}  // namespace

Layout plan_layout(std::span<const LayoutItem> items, int ranks,
                   std::optional<std::int64_t> chunk_bytes, bool whole_blocks) {
  Layout layout =
      chunk_bytes ? pack(items, *chunk_bytes, whole_blocks) : search(items, whole_blocks);
  for (ChunkLayout& chunk : layout.chunks)
    chunk.bytes = round_up(chunk.bytes, (whole_blocks ? kBlockBytes : kPartAlignment) * ranks);
  return layout;
}

}  // namespace twinmem::detail
