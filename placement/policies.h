#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <twinmem/placement/policy.h>

namespace twinmem {

/// A new policy with its default options. Throws InvalidArgumentError for an unknown name.
TWINMEM_API std::shared_ptr<PlacementPolicy> make_policy(std::string_view name);

/// A policy given by name or as an object.
class PolicyChoice {
 public:
  PolicyChoice(const char* name) : policy_(make_policy(name)) {}
  PolicyChoice(const std::string& name) : policy_(make_policy(name)) {}
  template <typename P>
  PolicyChoice(std::shared_ptr<P> policy) : policy_(std::move(policy)) {}

  [[nodiscard]] const std::shared_ptr<PlacementPolicy>& get() const { return policy_; }

 private:
  std::shared_ptr<PlacementPolicy> policy_;
};

namespace policies {

/// Evicts every held tensor.
class TWINMEM_API Cpu final : public PlacementPolicy {
 public:
  std::vector<TensorId> evict(const EvictionRequest& request) override;
  std::int64_t budget_bytes(const PlacementContext& context) override;
  [[nodiscard]] std::string name() const override { return "cpu"; }
};

/// Evicts nothing. What does not fit is an OutOfMemoryError.
class TWINMEM_API Cuda final : public PlacementPolicy {
 public:
  std::vector<TensorId> evict(const EvictionRequest& request) override;
  std::int64_t budget_bytes(const PlacementContext& context) override;
  [[nodiscard]] std::string name() const override { return "cuda"; }
};

/// Plans the whole iteration from the trace: what stays between its uses, and when the rest is
/// written back, dropped and fetched. It moves nothing when all fits.
class TWINMEM_API Auto final : public PlacementPolicy {
 public:
  Auto();
  ~Auto() override;

  std::vector<TensorId> evict(const EvictionRequest& request) override;
  std::int64_t budget_bytes(const PlacementContext& context) override;
  Prefetch prefetch(const PlacementContext& context) override;
  [[nodiscard]] std::string name() const override { return "auto"; }

 private:
  class Follower;
  std::unique_ptr<Follower> follower_;
};

}  // namespace policies
}  // namespace twinmem
