#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace twinmem::detail {

struct LayoutItem {
  std::int64_t bytes = 0;
  /// Only items of one family share a chunk.
  int family = 0;
};

/// Neighbouring weights that are gathered and reduced as one. Each rank owns an equal part.
struct ChunkLayout {
  std::vector<std::size_t> items;
  std::vector<std::int64_t> offsets_bytes;
  std::int64_t bytes = 0;
};

struct Layout {
  /// What a chunk may take. A larger item has a chunk to itself, but for small neighbours.
  std::int64_t chunk_bytes = 0;
  /// The room that the chunks leave unused. It is never allocated.
  std::int64_t waste_bytes = 0;
  /// In the order of their first items.
  std::vector<ChunkLayout> chunks;
};

/// Packs `items` in their order. Without `chunk_bytes`, it takes the size that wastes least among
/// those that suit the total. No limit enters, since the order of a sum over ranks depends on where
/// in a chunk an element lies, and placement must not change a result. With
/// `whole_blocks`, ranks share an item of 4 KiB or more only at multiples of 128 of its elements.
Layout plan_layout(std::span<const LayoutItem> items, int ranks,
                   std::optional<std::int64_t> chunk_bytes, bool whole_blocks = false);

}  // namespace twinmem::detail
