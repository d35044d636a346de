#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <twinmem/placement/detail/residency.h>
#include <twinmem/placement/policy.h>

namespace twinmem::detail {

[[nodiscard]] inline RoomLimits room_limits(const PlacementLimits& limits) {
  return {limits.capacity_bytes - limits.slack_bytes, limits.model_data_bytes};
}

/// What the device looks like at one adjustment.
struct Conditions {
  PlacementLimits limits;
  /// Device memory that this manager does not place, now.
  std::int64_t non_model_bytes = 0;
  /// The part of that which other managers of the device can evict.
  std::int64_t reclaimable_bytes = 0;
  /// The non-model memory that there was before the running pass or step began.
  std::int64_t lasting_bytes = 0;
  /// An optimizer step is running, so no memory depends on the batch.
  bool stepping = false;

  /// Says what the non-model memory is, and what would make room for `model_bytes` of model data
  /// and `more_bytes` of activations.
  [[nodiscard]] std::string advice(std::int64_t model_bytes, std::int64_t more_bytes) const;
  /// The most model data that the device can take now, slack included.
  [[nodiscard]] std::int64_t hard_limit_bytes() const;
  /// The conditions for model data and `activation_bytes` together. The limit on model data does
  /// not count activations, so it rises by as much.
  [[nodiscard]] Conditions with_activations(std::int64_t activation_bytes) const;
};

/// Moves to carry out, in this order.
struct Decision {
  std::vector<TensorId> write_back;
  std::vector<TensorId> evict;
  /// Needed now.
  std::vector<TensorId> demand;
  std::vector<TensorId> prefetch;
};

/// Asks a policy and checks its answers. It changes nothing, so a refused answer moves nothing.
class Planner {
 public:
  Planner(const Residency& residency, std::shared_ptr<PlacementPolicy> policy);

  /// The result is good until the next call. Throws OutOfMemoryError if the pinned tensors do not
  /// fit, and PolicyError if the policy fails.
  const Decision& decide(const Conditions& conditions);
  /// Victims that free `bytes`, or all that can be freed, for an allocation that found no memory.
  /// At least `model_bytes` of that are model data.
  std::vector<TensorId> relieve(std::int64_t bytes, const Conditions& conditions,
                                std::int64_t model_bytes = 0);
  /// The model data that the policy would keep on the device now.
  std::int64_t budget_bytes(const Conditions& conditions);

  /// Whether a call into the policy is under way.
  [[nodiscard]] bool asking() const { return asking_; }
  [[nodiscard]] const PlacementPolicy& policy() const { return *policy_; }

 private:
  /// An amount under each of the two limits.
  struct Bytes {
    std::int64_t all = 0;
    std::int64_t model_data = 0;
  };

  template <typename Call>
  auto ask(const char* method, Call call);
  void describe(const Conditions& conditions);
  void check_fit(Conditions conditions) const;
  /// Returns the part of `spare` that the accepted fetches take.
  Bytes accept_prefetch(Bytes spare);
  void choose_victims(Bytes needed, std::vector<TensorId>& victims);
  void add_model_victims(std::int64_t bytes, std::vector<TensorId>& victims) const;
  /// Refuses an unknown id. Returns false if `id` was already seen in this answer.
  bool first_mention(const char* method, TensorId id);

  const Residency& residency_;
  std::shared_ptr<PlacementPolicy> policy_;
  EvictionRequest request_;
  Decision decision_;
  /// For each id, the number of the last answer that named it.
  std::vector<std::int64_t> mentioned_in_;
  std::int64_t answer_ = 0;
  bool asking_ = false;
};

}  // namespace twinmem::detail
