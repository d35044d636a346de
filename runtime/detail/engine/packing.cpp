#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>

#include <twinmem/runtime/detail/engine/packing.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/base/rounding.h>
#include <twinmem/tracer/detail/groups.h>

namespace twinmem::detail {
namespace {

constexpr std::int64_t kMostPackBytes = std::int64_t{4} << 20;
/// A tensor is small if this many fit in a pack.
constexpr std::int64_t kLeastMembers = 8;
/// Each use of a pack, and each move, takes time for every member.
constexpr std::size_t kMostMembers = 64;

/// The room that the tightest period has left beside what it pins.
std::int64_t least_spare_bytes(const Trace& trace, const PlacementLimits& limits) {
  std::vector<std::int64_t> released(trace.uses.size() + 1);
  std::int64_t pinned = trace.fixed_bytes;
  std::int64_t spare = kNever;
  for (std::size_t i = 0; i < trace.uses.size(); ++i) {
    const TracedTensor& tensor = trace.tensors[trace.uses[i].id];
    // No op takes an activation while it is pinned, so that has no need to fit beside a pack.
    const std::int64_t bytes = tensor.kind == TensorKind::Activation ? 0 : tensor.bytes;
    pinned += bytes - released[i];
    released[trace.uses[i].released_at] += bytes;
    spare = std::min(spare, limits.room_beside(trace.non_model_bytes[i]) - pinned);
  }
  return spare;
}

/// The trace as it would have been with each id replaced. If a pack is pinned already, the use of
/// another of its members does not enter the compute list.
Trace renamed(const Trace& old, const std::vector<TensorId>& new_id, const Residency& residency) {
  Trace trace{.tensors = old.tensors,
              .frees = old.frees,
              .fixed_bytes = old.fixed_bytes,
              .h2d_bytes_per_second = old.h2d_bytes_per_second,
              .d2h_bytes_per_second = old.d2h_bytes_per_second,
              .recomputes = old.recomputes,
              .passes = old.passes};
  for (auto id = static_cast<TensorId>(old.tensors.size()); id < residency.id_count(); ++id) {
    trace.tensors.push_back({residency.name(id), residency.entry(id).kind,
                             residency.entry(id).bytes, residency.members(id)});
  }
  const bool timed = !old.period_seconds.empty();
  std::vector<std::int64_t> new_index(old.uses.size() + 1);
  std::vector<std::int64_t> last_use(trace.tensors.size(), -1);
  for (std::int64_t i = 0; i < std::ssize(old.uses); ++i) {
    TensorUse use = old.uses[i];
    if (new_id[use.id] != use.id) {
      trace.tensors[use.id].bytes = 0;
      use.id = new_id[use.id];
      if (use.access == Access::Create) use.access = Access::Write;
    }
    std::int64_t& last = last_use[use.id];
    if (last >= 0 && trace.uses[last].released_at > i) {
      TensorUse& outer = trace.uses[last];
      outer.access = std::max(outer.access, use.access);
      outer.released_at = std::max(outer.released_at, use.released_at);
      trace.uses.back().adjusts |= use.adjusts;
      trace.non_model_bytes.back() = std::max(trace.non_model_bytes.back(), old.non_model_bytes[i]);
      if (timed) trace.period_seconds.back() += old.period_seconds[i];
    } else {
      last = std::ssize(trace.uses);
      trace.uses.push_back(use);
      trace.non_model_bytes.push_back(old.non_model_bytes[i]);
      if (timed) trace.period_seconds.push_back(old.period_seconds[i]);
    }
    new_index[i + 1] = std::ssize(trace.uses);
  }
  spread_over_groups(trace);
  for (TensorUse& use : trace.uses) use.released_at = new_index[use.released_at];
  for (TensorFree& freed : trace.frees) freed.index = new_index[freed.index];
  for (TracedPass& pass : trace.passes) pass.start = new_index[pass.start];
  return trace;
}

}  // namespace

bool Packer::movable(TensorId id) const {
  const auto& entry = residency_.entry(id);
  // A pack would have to be written, though its members are on the disk already.
  return entry.present && entry.pins == 0 && !transfers_.exposed(id) &&
         !transfers_.block(id)->disk_copy();
}

/// Tensors share a pack only if they are of one kind and all frozen or all written.
std::vector<std::vector<TensorId>> Packer::choose_members(const Trace& trace) const {
  // A pack is a small part of the spare room, so that an op which fitted before still does when
  // its tensors bring their packs along.
  const std::int64_t pack_bytes = std::min(kMostPackBytes, least_spare_bytes(trace, limits_) / 8);
  std::vector<bool> written(trace.tensors.size());
  std::vector<bool> passed(trace.tensors.size());
  for (const TensorUse& use : trace.uses)
    written[use.id] = written[use.id] || use.access != Access::Read;
  for (const TensorFree& freed : trace.frees) passed[freed.id] = true;

  struct Open {
    std::vector<TensorId> ids;
    std::int64_t bytes = 0;
  };
  std::map<std::pair<TensorKind, bool>, Open> open;
  std::vector<std::vector<TensorId>> packs;
  for (const TensorUse& use : trace.uses) {
    if (passed[use.id]) continue;
    passed[use.id] = true;
    const auto& entry = residency_.entry(use.id);
    const std::int64_t bytes = round_up(entry.bytes, HostArena::kAlignment);
    const bool lasting =
        entry.kind == TensorKind::Weight || entry.kind == TensorKind::OptimizerState;
    if (!lasting || !movable(use.id) || bytes * kLeastMembers > pack_bytes) continue;
    Open& pack = open[{entry.kind, written[use.id]}];
    if (pack.bytes + bytes > pack_bytes || pack.ids.size() == kMostMembers) {
      packs.push_back(std::exchange(pack, {}).ids);
    }
    pack.ids.push_back(use.id);
    pack.bytes += bytes;
  }
  for (auto& [key, pack] : open) {
    if (pack.ids.size() > 1) packs.push_back(std::move(pack.ids));
  }
  return packs;
}

TensorId Packer::merge(const std::vector<TensorId>& members) {
  std::vector<std::int64_t> offsets;
  std::vector<TensorId> resident;
  std::int64_t bytes = 0;
  for (const TensorId id : members) {
    offsets.push_back(round_up(bytes, HostArena::kAlignment));
    bytes = offsets.back() + residency_.entry(id).bytes;
    if (residency_.entry(id).on_device) resident.push_back(id);
  }
  const TensorId id =
      residency_.add(text(residency_.name(members[0]), " and ", members.size() - 1, " more"),
                     residency_.entry(members[0]).kind);
  auto pack = transfers_.new_block(id, bytes);
  transfers_.disk() != nullptr ? transfers_.reserve_host(*pack) : pack->reserve_host();
  transfers_.evict(resident);
  char* data = pack->host_data();
  for (std::size_t i = 0; i < members.size(); ++i) {
    Block& member = *transfers_.block(members[i]);
    transfers_.use_on_host(members[i], false);
    std::memcpy(data + offsets[i], member.host_data(), member.bytes());
  }
  for (std::size_t i = 0; i < members.size(); ++i) {
    pack->take_storages(*transfers_.block(members[i]), offsets[i]);
    transfers_.remove(members[i]);
  }
  transfers_.install(std::move(pack), Place::Host);
  residency_.set_members(id, members);
  return id;
}

/// Whether all members of a traced pack exist, are unpinned and have their traced sizes.
bool Packer::can_restore(const TracedTensor& pack) const {
  std::int64_t bytes = 0;
  for (const TensorId id : pack.members) {
    if (!movable(id)) return false;
    bytes = round_up(bytes, HostArena::kAlignment) + residency_.entry(id).bytes;
  }
  return !pack.members.empty() && bytes == pack.bytes;
}

void Packer::restore_packs() {
  const std::shared_ptr<const Trace> trace = residency_.list().trace();
  // Packs that were sized for a higher limit could keep an op from fitting.
  if (least_spare_bytes(*trace, limits_) < 0) return;
  try {
    for (const TracedTensor& pack : trace->tensors) {
      if (can_restore(pack)) merge(pack.members);
    }
  } catch (const Error& error) {
    log(LogLevel::Info, "some small tensors stay on their own: ", error.what());
  }
  // Merging removed the members, which must not count as a departure from the trace.
  residency_.list().set_trace(trace);
}

void Packer::pack_small_tensors() {
  ComputeList& list = residency_.list();
  const std::shared_ptr<const Trace> trace = list.trace();
  if (std::any_of(trace->tensors.begin(), trace->tensors.end(),
                  [](const TracedTensor& tensor) { return !tensor.members.empty(); })) {
    restore_packs();
    return;
  }
  const auto packs = choose_members(*trace);
  if (packs.empty()) return;
  std::vector<TensorId> new_id(trace->tensors.size());
  std::iota(new_id.begin(), new_id.end(), 0);
  try {
    for (const auto& members : packs) {
      const TensorId pack = merge(members);
      for (const TensorId id : members) new_id[id] = pack;
    }
  } catch (const Error& error) {
    log(LogLevel::Info, "some small tensors stay on their own: ", error.what());
  }
  list.set_trace(std::make_shared<Trace>(renamed(*trace, new_id, residency_)));
}

}  // namespace twinmem::detail
