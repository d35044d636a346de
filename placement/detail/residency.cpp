#include <algorithm>

#include <twinmem/placement/detail/residency.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem::detail {

void Residency::count(const Entry& entry, std::int64_t sign) {
  if (!entry.present) return;
  const std::int64_t bytes = sign * entry.bytes;
  Totals& totals = entry.activation() ? activations_ : model_data_;
  (entry.on_device ? totals.device_bytes : totals.host_bytes) += bytes;
  if (entry.kept_result) kept_bytes_ += bytes;
  if (entry.demanded()) totals.demand_bytes += bytes;
  if (entry.evictable()) {
    totals.held_bytes += bytes;
    held_count_ += sign;
  }
}

template <typename Edit>
void Residency::change(TensorId id, Edit edit) {
  Entry& entry = entries_[id];
  const bool was_demanded = entry.demanded();
  if (entry.evictable()) rank(id, false);
  count(entry, -1);
  edit(entry);
  count(entry, 1);
  if (entry.evictable()) rank(id, true);
  if (entry.demanded() && !was_demanded) demand_.push_back(id);
  if (was_demanded && !entry.demanded()) {
    demand_.erase(std::find(demand_.begin(), demand_.end(), id));
  }
}

TensorId Residency::set_aside(const TracedTensor& tensor) {
  entries_.push_back({.kind = tensor.kind});
  labels_.push_back({.name = tensor.name, .traced_bytes = tensor.bytes});
  set_aside_.emplace(std::pair(tensor.name, tensor.kind), id_count() - 1);
  return id_count() - 1;
}

TensorId Residency::add(std::string name, TensorKind kind) {
  if (!set_aside_.empty()) {
    const auto [first, last] = set_aside_.equal_range({name, kind});
    if (first != last) return set_aside_.extract(first).mapped();
  }
  entries_.push_back({.kind = kind});
  labels_.push_back({.name = std::move(name)});
  return id_count() - 1;
}

void Residency::describe(TensorId id, std::string name, TensorKind kind) {
  labels_[id].name = std::move(name);
  entries_[id].kind = kind;
}

void Residency::set_saves_seconds(TensorId id, double seconds) {
  labels_[id].saves_seconds = seconds;
  entries_[id].kept_result = seconds > 0;
}

void Residency::size_activation(TensorId id, std::int64_t bytes) {
  Label& label = labels_[id];
  const bool again = std::exchange(label.sized_in_iteration, iteration_) == iteration_;
  label.traced_bytes = std::max(bytes, again ? label.traced_bytes : 0);
}

void Residency::set_payload(TensorId id, std::int64_t bytes, Place place) {
  if (entries_[id].activation()) {
    size_activation(id, bytes);
  } else if (std::exchange(labels_[id].traced_bytes, bytes) != bytes) {
    foresight_.invalidate();
  }
  change(id, [&](Entry& entry) {
    entry.bytes = bytes;
    entry.present = true;
    entry.on_device = place == Place::Device;
    entry.dirty = entry.on_device;
  });
}

void Residency::clear_payload(TensorId id) {
  if (!entries_[id].present) return;
  foresight_.record_free(id);
  change(id, [](Entry& entry) {
    entry.bytes = 0;
    entry.present = false;
    entry.on_device = false;
    entry.dirty = false;
  });
}

void Residency::add_fixed_bytes(std::int64_t bytes) {
  fixed_bytes_ += bytes;
  model_data_.device_bytes += bytes;
  foresight_.invalidate();
}

bool Residency::pin(TensorId id, Access access) {
  const bool outermost = entries_[id].pins == 0;
  change(id, [&](Entry& entry) {
    if (entry.pins++ > 0) return;
    entry.use_handle = foresight_.begin_use(id, access);
    entry.last_use = use_count_++;
  });
  if (access != Access::Read) mark_written(id);
  return outermost;
}

void Residency::unpin(TensorId id) {
  change(id, [&](Entry& entry) {
    if (--entry.pins > 0) return;
    foresight_.end_use(std::exchange(entry.use_handle, {}));
    entry.writing = false;
  });
}

void Residency::mark_written(TensorId id) {
  Entry& entry = entries_[id];
  entry.writing = entry.pins > 0;
  entry.dirty = entry.on_device;
  foresight_.mark_written(entry.use_handle);
}

void Residency::moved(TensorId id, Place place) {
  change(id, [&](Entry& entry) {
    entry.on_device = place == Place::Device;
    entry.dirty = entry.on_device && entry.writing;
  });
}

void Residency::describe_tensors(Trace& trace) const {
  trace.fixed_bytes = fixed_bytes_;
  trace.recomputes = recomputes_;
  trace.tensors.resize(entries_.size());
  for (const TensorUse& use : trace.uses) trace.tensors[use.id].bytes = 1;
  for (const TensorFree& freed : trace.frees) trace.tensors[freed.id].bytes = 1;
  for (TensorId id = 0; id < id_count(); ++id) {
    const bool existed = entries_[id].present || trace.tensors[id].bytes != 0;
    trace.tensors[id] = {name(id), entries_[id].kind, existed ? labels_[id].traced_bytes : 0,
                         labels_[id].members, labels_[id].saves_seconds};
  }
}

/// As the other memory of each period is, an activation is planned at the largest size seen.
void Residency::raise_activations(ComputeList& list) const {
  list.raise_activations([&](TensorId id) {
    return labels_[id].sized_in_iteration == iteration_ ? labels_[id].traced_bytes : 0;
  });
}

Outcome Residency::end_pass() {
  const Outcome outcome = foresight_.end_pass([&](Trace& trace) { describe_tensors(trace); });
  if (confirms_trace(outcome)) raise_activations(foresight_.pass());
  return outcome;
}

Outcome Residency::end_iteration() {
  const Outcome outcome = foresight_.end_iteration([&](Trace& trace) { describe_tensors(trace); });
  if (confirms_trace(outcome)) raise_activations(list());
  ++iteration_;
  recomputes_ = false;
  iteration_start_ = use_count_;
  // A policy that no longer walks an order, as after warm-up, should not pay for its upkeep.
  rankings_ = {};
  return outcome;
}

Candidate Residency::tensor(TensorId id) const {
  if (id < 0 || id >= id_count()) fail<PolicyError>("no tensor has the id ", id);
  const Entry& entry = entries_[id];
  return {.id = id,
          .name = name(id),
          .kind = entry.kind,
          .bytes = entry.bytes,
          .dirty = entry.dirty,
          .on_device = entry.on_device,
          .pinned = entry.pins > 0,
          .last_use = entry.last_use - iteration_start_,
          .next_use = foresight_.guide().next_use(id)};
}

Residency::Key Residency::key(Order order, TensorId id) const {
  if (order == Order::Registration) return {0, id};
  if (order == Order::LeastRecentlyUsed) return {entries_[id].last_use, id};
  const std::int64_t next = foresight_.guide().next_use(id);
  const bool tied = order == Order::FurthestInIteration && next != kNever &&
                    next >= std::ssize(foresight_.guide().trace()->uses);
  return {tied ? -kNever : -next, id};
}

void Residency::rank(Order order, TensorId id, bool evictable) const {
  Ranking& ranking = rankings_.at(static_cast<std::size_t>(order));
  if (!ranking.kept) return;
  if (id >= std::ssize(ranking.ranks)) ranking.ranks.resize(entries_.size());
  std::optional<std::int64_t>& rank = ranking.ranks[id];
  if (rank) ranking.keys.erase({*rank, id});
  rank.reset();
  if (evictable) rank = ranking.keys.insert(key(order, id)).first->first;
}

void Residency::follow_guide() const {
  const ComputeList& guide = foresight_.guide();
  const auto [from, to] = std::minmax({std::exchange(ranked_index_, guide.index()), guide.index()});
  const bool same_trace = ranked_guide_ == &guide && ranked_generation_ == guide.generation();
  ranked_guide_ = &guide;
  ranked_generation_ = guide.generation();
  if (same_trace && (from == to || !guide.trace())) return;
  for (const Order order : {Order::FurthestNextUse, Order::FurthestInIteration}) {
    Ranking& ranking = rankings_.at(static_cast<std::size_t>(order));
    if (!ranking.kept) continue;
    if (!same_trace || to - from > id_count()) {
      ranking = {};
      continue;
    }
    // Only the tensors whose uses were passed have another next use.
    for (std::int64_t index = from + 1; index <= to; ++index) {
      const TensorId id = guide.trace()->uses[index].id;
      if (id < std::ssize(ranking.ranks) && ranking.ranks[id]) rank(order, id, true);
    }
  }
}

void Residency::rank(TensorId id, bool evictable) {
  follow_guide();
  for (std::size_t order = 0; order < rankings_.size(); ++order) {
    rank(static_cast<Order>(order), id, evictable);
  }
}

std::optional<TensorId> Residency::candidate_after(Order order,
                                                   std::optional<TensorId> previous) const {
  follow_guide();
  Ranking& ranking = rankings_.at(static_cast<std::size_t>(order));
  if (!std::exchange(ranking.kept, true)) {
    for (TensorId id = 0; id < id_count(); ++id) {
      if (entries_[id].evictable()) rank(order, id, true);
    }
  }
  const auto next =
      previous ? ranking.keys.upper_bound(key(order, tensor(*previous).id)) : ranking.keys.begin();
  return next == ranking.keys.end() ? std::nullopt : std::optional(next->second);
}

}  // namespace twinmem::detail
