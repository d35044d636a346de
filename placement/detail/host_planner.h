#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <absl/container/flat_hash_set.h>

#include <twinmem/placement/detail/residency.h>

namespace twinmem::detail {

/// One stretch of the host's memory.
struct HostHolding {
  enum class State : std::uint8_t {
    Free,
    /// It cannot be given up now.
    Fixed,
    /// The copy of a tensor that the device has too.
    Replica,
    /// The same, but giving it up makes compute wait until the tensor has arrived.
    Arriving,
    /// The tensor is on the disk too, is on its way there, or would have to be written.
    Written,
    Writing,
    Unwritten
  };

  TensorId id = -1;
  std::int64_t bytes = 0;
  State state = State::Free;
  /// A buffer cannot span this and the holding before it.
  bool starts_region = false;
};

/// What a request for host memory may push out.
struct HostTerms {
  /// Only tensors that are needed later than this one, if any.
  std::optional<TensorId> later_than;
  /// The states are in the order of their prices.
  HostHolding::State dearest = HostHolding::State::Unwritten;
};

/// Decides what stays in RAM when there is a disk below it. It moves nothing, and knows nothing of
/// the policy. See Note [The disk].
class HostPlanner {
 public:
  explicit HostPlanner(const Residency& residency) : residency_(residency) {}

  /// The neighbours that make a stretch of `bytes` at the least cost, as a part of `holdings`. It
  /// is empty if there are none.
  [[nodiscard]] std::span<const HostHolding> choose_room(std::span<const HostHolding> holdings,
                                                         std::int64_t bytes,
                                                         const HostTerms& terms) const;
  /// Tensors that are not on the device, in order of use: those in demand, and `horizon_bytes`
  /// more.
  [[nodiscard]] std::vector<TensorId> upcoming(std::int64_t horizon_bytes) const;

  /// Without a trace, the tensor that came to the host longest ago leaves first.
  void note_arrival(TensorId id);
  /// Work that the trace does not show needs the tensor on the host, until the next adjustment.
  void note_host_use(TensorId id);
  void note_adjustment() { in_host_use_.clear(); }
  /// Each payload of this tensor is freed soon after it is made, so writing it gains little room.
  void note_short_life(TensorId id) { short_lived_.insert(id); }
  /// The tensor has left the RAM for the spill file.
  void note_spill(TensorId id) { spills_.insert(gap_of(id)); }
  /// Whether a tensor that has just left the device went on to the disk the last time that it left
  /// for the same stretch of the trace. The answer is given once for each spill.
  bool will_spill(TensorId id) { return spills_.erase(gap_of(id)) > 0; }

 private:
  /// How many uses lie before the next one of `id`. It is above zero.
  [[nodiscard]] double distance(TensorId id) const;
  [[nodiscard]] double furthest_distance() const;
  /// The tensor, and the index of its next use.
  [[nodiscard]] std::pair<TensorId, std::int64_t> gap_of(TensorId id) const;

  const Residency& residency_;
  /// By id.
  std::vector<std::int64_t> arrivals_;
  std::int64_t arrival_count_ = 0;
  std::vector<TensorId> in_host_use_;
  absl::flat_hash_set<TensorId> short_lived_;
  absl::flat_hash_set<std::pair<TensorId, std::int64_t>> spills_;
};

}  // namespace twinmem::detail
