// The part of DiskTier that makes room on the host, and reads ahead into it.
#include <algorithm>

#include <twinmem/runtime/detail/engine/disk_tier.h>
#include <twinmem/runtime/detail/engine/transfers.h>

namespace twinmem::detail {
namespace {

/// Reads look ahead by this part of the host's memory, up to a bound. What is read early takes the
/// room of something that must then be read too, so looking further adds to the traffic.
constexpr std::int64_t kHorizonsInHost = 8;
constexpr std::int64_t kMostHorizonBytes = std::int64_t{1} << 30;
/// An adjustment gives up after so many reads that found no room.
constexpr int kMostRefusedReads = 4;

}  // namespace

HostHolding::State DiskTier::state_of(const Block& block) const {
  using State = HostHolding::State;
  const TensorId id = block.id();
  const DiskCopy* copy = block.disk_copy().get();
  const bool writing = copy != nullptr && !copy->written();
  // Others who have the host copy, or tensors without the key, may write it at any time.
  if (std::ranges::count(held_, id) > 0 || transfers_.exposed(id) || block.borrows() ||
      block.host_buffer().use_count() > (writing ? 2 : 1)) {
    return State::Fixed;
  }
  if (writing) return State::Writing;
  const Residency::Entry& entry = residency_.entry(id);
  if (block.on_device() && (entry.dirty || !in_use_ || !leaving_.contains(id))) {
    return copy != nullptr || block.shows_device() ? State::Replica : State::Arriving;
  }
  return copy != nullptr ? State::Written : State::Unwritten;
}

std::vector<HostHolding> DiskTier::holdings() const {
  std::vector<HostHolding> all;
  for (const auto& [start, range] : transfers_.arena().pool().all()) {
    HostHolding& each =
        all.emplace_back(HostHolding{.bytes = range.bytes, .starts_region = start == range.region});
    if (range.free) continue;
    each.id = range.tag.buffer->owner;
    const Block* block = each.id >= 0 ? transfers_.block(each.id) : nullptr;
    const bool owned = block != nullptr && block->host_buffer().get() == range.tag.buffer;
    each.state = owned ? state_of(*block) : HostHolding::State::Fixed;
  }
  return all;
}

/// It waits only if the tensor is `Writing` or `Unwritten`. It does nothing if it finds that the
/// tensor was written unannounced, so the caller must look again.
void DiskTier::give_up(TensorId id) {
  using State = HostHolding::State;
  Block& block = *transfers_.block(id);
  if (state_of(block) > State::Written) write_now(block);
  if (transfers_.written_unannounced(id)) {
    block.set_disk_copy(nullptr);
    if (!block.on_device()) return;
    residency_.mark_dirty(id);
  }
  if (block.on_device() && (residency_.entry(id).dirty || !block.disk_copy())) {
    block.prepare(true);
    residency_.mark_dirty(id);
    return;
  }
  if (state_of(block) == State::Written && block.disk_copy()->file().is_spill()) {
    planner_.note_spill(id);
  }
  block.drop_host_copy();
  in_use_ = true;
}

void DiskTier::write_ahead(std::span<const HostHolding> victims) {
  for (const HostHolding& each : victims) {
    if (each.state == HostHolding::State::Unwritten && !failing_) {
      start_write(*transfers_.block(each.id));
    }
  }
}

HostArena::Lease DiskTier::obtain(std::int64_t bytes) {
  std::exception_ptr failure;
  auto dearest = HostHolding::State::Unwritten;
  while (true) {
    collect();
    if (HostArena::Lease lease = transfers_.arena().try_allocate(bytes)) return lease;
    std::vector<HostHolding> all = holdings();
    const std::int64_t needed = HostArena::pooled_bytes(bytes);
    const auto chosen = planner_.choose_room(all, needed, {.dearest = dearest});
    if (chosen.empty() && flights_.empty()) break;
    if (chosen.empty()) {
      finish(flights_.begin()->first);
      continue;
    }
    const std::vector<HostHolding> victims(chosen.begin(), chosen.end());
    write_ahead(victims);
    if (!residency_.foresight().guide().on_trace() &&
        std::ranges::count(victims, HostHolding::State::Unwritten, &HostHolding::state) > 0) {
      // No plan has foreseen this. More is likely to come, so keep the disk busy meanwhile.
      for (HostHolding& each : std::span(all).subspan(chosen.data() - all.data(), chosen.size())) {
        each.state = HostHolding::State::Fixed;
      }
      write_ahead(planner_.choose_room(all, needed, {}));
    }
    try {
      for (const HostHolding& each : victims) {
        if (each.state != HostHolding::State::Free) give_up(each.id);
      }
    } catch (const DiskError&) {
      failure = std::current_exception();
      dearest = HostHolding::State::Written;
    }
  }
  try {
    return obtain_by_remapping(bytes, dearest);
  } catch (const HostMemoryError&) {
    if (failure) std::rethrow_exception(failure);
    throw;
  }
}

/// No mapping has a stretch that is large enough, so whole ones must go to make room for another.
HostArena::Lease DiskTier::obtain_by_remapping(std::int64_t bytes, HostHolding::State dearest) {
  while (true) {
    try {
      return transfers_.arena().allocate(bytes);
    } catch (const HostMemoryError&) {
      const std::vector<HostHolding> all = holdings();
      const auto victim = std::ranges::find_if(all, [&](const HostHolding& each) {
        return each.state > HostHolding::State::Fixed && each.state <= dearest;
      });
      if (victim == all.end() || bytes > transfers_.arena().limit_bytes()) throw;
      give_up(victim->id);
    }
  }
}

std::shared_ptr<HostBuffer> DiskTier::try_obtain(TensorId id, HostHolding::State dearest) {
  const std::int64_t bytes = residency_.entry(id).bytes;
  if (HostArena::Lease lease = transfers_.arena().try_allocate(bytes)) return lease;
  const std::vector<HostHolding> all = holdings();
  const auto victims = planner_.choose_room(all, HostArena::pooled_bytes(bytes),
                                            {.later_than = id, .dearest = dearest});
  const auto waits = [](const HostHolding& each) {
    return each.state > HostHolding::State::Written;
  };
  if (victims.empty() || std::ranges::any_of(victims, waits)) {
    write_ahead(victims);
    return nullptr;
  }
  for (const HostHolding& each : victims) {
    if (each.state != HostHolding::State::Free) give_up(each.id);
  }
  return transfers_.arena().try_allocate(bytes);
}

void DiskTier::read_ahead() {
  if (failing_) return;
  const std::int64_t horizon_bytes =
      std::min(transfers_.arena().limit_bytes() / kHorizonsInHost, kMostHorizonBytes);
  int refused = 0;
  for (const TensorId id : planner_.upcoming(horizon_bytes)) {
    const Block& block = *transfers_.block(id);
    if (!block.only_on_disk() || flights_.contains(block.disk_copy().get())) continue;
    if (auto buffer = try_obtain(id, HostHolding::State::Unwritten)) {
      launch(block, block.disk_copy(), std::move(buffer), false);
    } else if (++refused == kMostRefusedReads) {
      return;
    }
  }
}

}  // namespace twinmem::detail
