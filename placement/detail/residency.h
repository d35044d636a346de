#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/container/btree_set.h>

#include <twinmem/placement/policy.h>
#include <twinmem/tracer/detail/foresight.h>

namespace twinmem::detail {

/// Where each tensor is, whether it is pinned or dirty, and the totals. It moves nothing: whoever
/// moves a tensor reports that here afterwards. Every call is O(log n) or better.
class Residency final : public TensorTable {
 public:
  /// The part of a tensor's record that every use touches.
  struct Entry {
    std::int64_t bytes = 0;
    std::int64_t last_use = -1;
    Foresight::Handle use_handle;
    std::int32_t pins = 0;
    TensorKind kind = TensorKind::Other;
    bool present = false;
    bool on_device = false;
    /// On the device, with no valid host copy.
    bool dirty = false;
    /// A use that holds a pin writes it.
    bool writing = false;
    /// An activation that can be dropped, at the cost of computing it again.
    bool kept_result = false;

    [[nodiscard]] bool activation() const { return kind == TensorKind::Activation; }
    [[nodiscard]] bool evictable() const { return present && on_device && pins == 0; }
    [[nodiscard]] bool demanded() const { return present && !on_device && pins > 0; }
  };

  struct Totals {
    std::int64_t device_bytes = 0;
    /// Only on the host.
    std::int64_t host_bytes = 0;
    /// The part of `device_bytes` that can be evicted.
    std::int64_t held_bytes = 0;
    /// The part of `host_bytes` that is pinned.
    std::int64_t demand_bytes = 0;

    [[nodiscard]] std::int64_t bytes() const { return device_bytes + host_bytes; }
    /// What must be on the device now.
    [[nodiscard]] std::int64_t needed_bytes() const {
      return device_bytes - held_bytes + demand_bytes;
    }
  };

  explicit Residency(std::int64_t most_uses = ComputeList::kDefaultMostUses)
      : foresight_(most_uses) {}

  /// An id with no payload: one that was set aside for this name and kind, or a new one.
  TensorId add(std::string name, TensorKind kind);
  /// Sets an id aside for a tensor that a loaded trace foresees.
  TensorId set_aside(const TracedTensor& tensor);
  void set_members(TensorId pack, std::vector<TensorId> members) {
    labels_[pack].members = std::move(members);
  }
  void describe(TensorId id, std::string name, TensorKind kind);
  /// Makes an activation without a payload a kept result, or with zero an ordinary one.
  void set_saves_seconds(TensorId id, double seconds);
  /// Notes that backward runs a part of the forward again in this iteration.
  void note_recomputation() { recomputes_ = true; }
  /// A payload on the device has no host copy yet, so it is dirty. A new size is a departure from
  /// the trace, unless it is that of an activation.
  void set_payload(TensorId id, std::int64_t bytes, Place place);
  void clear_payload(TensorId id);
  void add_fixed_bytes(std::int64_t bytes);

  /// Pins are counted, and only the outermost is a use in the compute list. Returns whether it was.
  bool pin(TensorId id, Access access);
  void unpin(TensorId id);
  void mark_written(TensorId id);

  void moved(TensorId id, Place place);
  void written_back(TensorId id) { entries_[id].dirty = false; }
  /// The host copy of a tensor on the device is stale or gone, though no use wrote it.
  void mark_dirty(TensorId id) { entries_[id].dirty = true; }

  /// See `Foresight`.
  Outcome end_pass();
  Outcome end_iteration();

  [[nodiscard]] const Entry& entry(TensorId id) const { return entries_[id]; }
  [[nodiscard]] const std::string& name(TensorId id) const { return labels_[id].name; }
  [[nodiscard]] const std::vector<TensorId>& members(TensorId id) const {
    return labels_[id].members;
  }
  [[nodiscard]] Foresight& foresight() { return foresight_; }
  [[nodiscard]] const Foresight& foresight() const { return foresight_; }
  /// The list of the whole iteration.
  [[nodiscard]] ComputeList& list() { return foresight_.iteration(); }
  [[nodiscard]] const ComputeList& list() const { return foresight_.iteration(); }
  /// Pinned tensors that are not on the device, in order of use.
  [[nodiscard]] const std::vector<TensorId>& demand() const { return demand_; }
  [[nodiscard]] double saves_seconds(TensorId id) const { return labels_[id].saves_seconds; }
  /// The fixed bytes count as on the device.
  [[nodiscard]] const Totals& model_data() const { return model_data_; }
  [[nodiscard]] const Totals& activations() const { return activations_; }
  /// These four are sums of both.
  [[nodiscard]] std::int64_t device_bytes() const { return sum(&Totals::device_bytes); }
  [[nodiscard]] std::int64_t host_bytes() const { return sum(&Totals::host_bytes); }
  [[nodiscard]] std::int64_t held_bytes() const { return sum(&Totals::held_bytes); }
  [[nodiscard]] std::int64_t demand_bytes() const { return sum(&Totals::demand_bytes); }
  /// The part of the activations that is kept results.
  [[nodiscard]] std::int64_t kept_bytes() const { return kept_bytes_; }
  [[nodiscard]] std::int64_t fixed_bytes() const { return fixed_bytes_; }

  [[nodiscard]] TensorId id_count() const override {
    return static_cast<TensorId>(entries_.size());
  }
  [[nodiscard]] Candidate tensor(TensorId id) const override;
  [[nodiscard]] std::int64_t candidate_count() const override { return held_count_; }
  [[nodiscard]] std::optional<TensorId> candidate_after(
      Order order, std::optional<TensorId> previous) const override;

 private:
  struct Label {
    std::string name;
    /// The size of the latest payload, which the trace needs also when that is gone.
    std::int64_t traced_bytes = 0;
    std::vector<TensorId> members;
    double saves_seconds = 0;
    /// An activation's `traced_bytes` are the most that it had in this iteration.
    std::int64_t sized_in_iteration = -1;
  };
  using Key = std::pair<std::int64_t, TensorId>;
  /// The evictable tensors in one order. It is built when first asked for, then kept up.
  struct Ranking {
    absl::btree_set<Key> keys;
    /// For each id, the first half of its key if it has one.
    std::vector<std::optional<std::int64_t>> ranks;
    bool kept = false;
  };

  /// Applies `edit` to an entry and brings the totals and rankings up to date.
  template <typename Edit>
  void change(TensorId id, Edit edit);
  [[nodiscard]] std::int64_t sum(std::int64_t Totals::* part) const {
    return model_data_.*part + activations_.*part;
  }
  void size_activation(TensorId id, std::int64_t bytes);
  void describe_tensors(Trace& trace) const;
  void raise_activations(ComputeList& list) const;
  void count(const Entry& entry, std::int64_t sign);
  void rank(TensorId id, bool evictable);
  void rank(Order order, TensorId id, bool evictable) const;
  /// Brings the rankings by next use up to date with the guide's place.
  void follow_guide() const;
  [[nodiscard]] Key key(Order order, TensorId id) const;

  Foresight foresight_;
  std::vector<Entry> entries_;
  std::vector<Label> labels_;
  std::multimap<std::pair<std::string, TensorKind>, TensorId> set_aside_;
  std::vector<TensorId> demand_;
  mutable std::array<Ranking, 4> rankings_;
  /// The place that they are for.
  mutable const ComputeList* ranked_guide_ = nullptr;
  mutable std::int64_t ranked_generation_ = 0;
  mutable std::int64_t ranked_index_ = 0;
  std::int64_t use_count_ = 0;
  std::int64_t iteration_start_ = 0;
  std::int64_t iteration_ = 0;
  Totals model_data_;
  Totals activations_;
  std::int64_t kept_bytes_ = 0;
  std::int64_t held_count_ = 0;
  std::int64_t fixed_bytes_ = 0;
  bool recomputes_ = false;
};

}  // namespace twinmem::detail
