#pragma once

#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <twinmem/stateful_tensor/errors.h>
#include <twinmem/tracer/trace.h>

namespace twinmem {

/// What a policy may know of a tensor.
struct Candidate {
  TensorId id = 0;
  /// A null character follows it. It is good during one call of the policy.
  std::string_view name;
  TensorKind kind = TensorKind::Other;
  /// Zero while the tensor has no payload.
  std::int64_t bytes = 0;
  /// Evicting it takes a copy to the host. A clean tensor is just dropped.
  bool dirty = false;
  bool on_device = false;
  bool pinned = false;
  /// Counts uses from the start of this iteration, so it is negative for an earlier one.
  std::int64_t last_use = 0;
  /// An index into the compute list: past its end for a use in the next iteration, or `kNever`.
  std::int64_t next_use = kNever;
};

/// Orders in which candidates can be walked, at O(log n) each. Ties go by id.
enum class Order : std::uint8_t {
  Registration,
  LeastRecentlyUsed,
  FurthestNextUse,
  /// As `FurthestNextUse`, but all tensors with no use left in this iteration tie for first.
  FurthestInIteration,
};

/// The tensors of a manager, as policies see them. It is valid during one call of the policy.
class TWINMEM_API TensorTable {
 public:
  virtual ~TensorTable() = default;
  /// One more than the highest id.
  [[nodiscard]] virtual TensorId id_count() const = 0;
  /// Any tensor, evictable or not. Throws PolicyError for an unknown id.
  [[nodiscard]] virtual Candidate tensor(TensorId id) const = 0;
  [[nodiscard]] virtual std::int64_t candidate_count() const = 0;
  /// The evictable tensor that follows `previous` in `order`, or the first.
  [[nodiscard]] virtual std::optional<TensorId> candidate_after(
      Order order, std::optional<TensorId> previous) const = 0;
};

/// The tensors that can be evicted now: on the device and not pinned. The range is lazy, so a
/// policy pays only for those that it looks at.
class TWINMEM_API Candidates {
 public:
  class Iterator {
   public:
    using iterator_category = std::input_iterator_tag;
    using value_type = Candidate;
    using difference_type = std::ptrdiff_t;
    using pointer = const Candidate*;
    using reference = Candidate;

    Iterator() = default;
    Iterator(const TensorTable* table, Order order)
        : table_(table), order_(order), id_(table->candidate_after(order, std::nullopt)) {}

    Candidate operator*() const { return table_->tensor(id_.value_or(-1)); }
    Iterator& operator++() {
      id_ = table_->candidate_after(order_, id_);
      return *this;
    }
    bool operator==(const Iterator& other) const { return id_ == other.id_; }

   private:
    const TensorTable* table_ = nullptr;
    Order order_ = Order::Registration;
    std::optional<TensorId> id_;
  };

  Candidates() = default;
  explicit Candidates(const TensorTable& table, Order order = Order::Registration)
      : table_(&table), order_(order) {}

  [[nodiscard]] Candidates by(Order order) const { return Candidates(*table_, order); }
  [[nodiscard]] Iterator begin() const { return {table_, order_}; }
  [[nodiscard]] static Iterator end() { return {}; }
  [[nodiscard]] std::int64_t size() const { return table_->candidate_count(); }
  /// The ids from the front that together hold at least `bytes`, or all.
  [[nodiscard]] std::vector<TensorId> take(std::int64_t bytes) const;

 private:
  const TensorTable* table_ = nullptr;
  Order order_ = Order::Registration;
};

/// The limits that placement works under.
struct TWINMEM_API PlacementLimits {
  /// Device memory that the process may use for everything.
  std::int64_t capacity_bytes = 0;
  /// The cap on model data alone.
  std::int64_t model_data_bytes = kNever;
  /// The part of the capacity left for the allocator's fragmentation.
  std::int64_t slack_bytes = 0;

  /// What is left for model data beside `non_model_bytes` of other memory.
  [[nodiscard]] std::int64_t room_beside(std::int64_t non_model_bytes) const;
  bool operator==(const PlacementLimits&) const = default;
};

/// The situation at one adjustment of the layout.
struct PlacementContext {
  /// There is no trace yet.
  bool warmup = true;
  /// The trace foresaw the latest use.
  bool on_trace = false;
  /// The place of the latest use in the compute list; -1 before an iteration's first.
  std::int64_t compute_index = -1;
  /// Null in warm-up. A changed trace is a new object.
  std::shared_ptr<const Trace> trace;

  PlacementLimits limits;
  /// Other device memory in this period: the traced peak, or what is there now if that is more.
  std::int64_t non_model_bytes = 0;
  /// All that the limits and the trace allow for model data in this period.
  std::int64_t room_bytes = 0;
  /// Model data on the device.
  std::int64_t model_bytes = 0;
  /// The part of `model_bytes` that can be evicted.
  std::int64_t held_bytes = 0;
  /// Tensors in use that are not on the device yet.
  std::int64_t demand_bytes = 0;
  /// Their ids. They come in at this adjustment.
  std::span<const TensorId> demand;

  Candidates candidates;
  const TensorTable* tensors = nullptr;
  /// Above zero if the batch at hand is smaller than the largest, and `trace` is scaled down to it.
  /// Only a policy that follows passes sees that.
  std::int32_t size_class = 0;
};

struct EvictionRequest : PlacementContext {
  /// Never more than `held_bytes`.
  std::int64_t needed_bytes = 0;
};

/// Copies to start ahead of need. An id for which there is nothing to do is passed over.
struct Prefetch {
  /// Tensors to bring in, most urgent first. They are taken from the front while they fit the
  /// budget.
  std::vector<TensorId> fetch;
  /// Dirty tensors to copy to the host now. They stay on the device, and evicting them later is a
  /// drop.
  std::vector<TensorId> write_back;
};

/// Decides what leaves the device. The manager checks each answer and does the moving.
///
/// An adjustment calls `budget_bytes`, then `prefetch`, then `evict` if the model data would exceed
/// the budget. `evict` is also called on its own when an allocation finds no memory. Calls never
/// overlap, but may come from any thread. A policy object serves one manager at a time.
class TWINMEM_API PlacementPolicy {
 public:
  virtual ~PlacementPolicy() = default;

  /// Victims, best first: candidates, each at most once. They are taken from the front until
  /// `needed_bytes` are free. A policy that will not evict throws OutOfMemoryError.
  virtual std::vector<TensorId> evict(const EvictionRequest& request) = 0;
  /// The model data to aim for now. It is a target: tensors in use stay even if they exceed it.
  virtual std::int64_t budget_bytes(const PlacementContext& context) { return context.room_bytes; }
  virtual Prefetch prefetch(const PlacementContext& /*context*/) { return {}; }
  /// For messages.
  [[nodiscard]] virtual std::string name() const { return "custom"; }
  /// Whether the policy is to see activations too. They are then among the candidates and in the
  /// trace, and count in the context's `model_bytes`, `held_bytes`, `demand_bytes` and
  /// `room_bytes`. If its victims do not keep `model_data_bytes`, the manager adds others that do.
  [[nodiscard]] virtual bool places_activations() const { return false; }
  /// Whether the manager may also choose the trace by the passes that it sees. The trace can then
  /// change within an iteration, have passes that the iteration skips, or be that of a single pass.
  [[nodiscard]] virtual bool follows_passes() const { return false; }
};

}  // namespace twinmem
