#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <twinmem/placement/policy.h>
#include <twinmem/stateful_tensor/size.h>

struct twinmem_policy;

namespace twinmem {

/// A new policy from a text: a name, a built-in's name with options as in
/// "gemini:steady_cap_ratio=0.8", or the path of a plug-in as in "lib/mine.so" or
/// "mine.so:options". Throws InvalidArgumentError for an unknown name or option.
TWINMEM_API std::shared_ptr<PlacementPolicy> make_policy(std::string_view text);

using PolicyFactory = std::function<std::shared_ptr<PlacementPolicy>()>;

/// Gives a policy a name, for the life of the process. A name that is taken is an
/// InvalidArgumentError, unless `replace` is set and it is not a built-in's.
TWINMEM_API void register_policy(const std::string& name, PolicyFactory factory,
                                 bool replace = false);
/// The built-in and the registered names, sorted.
TWINMEM_API std::vector<std::string> policy_names();

/// A new policy from a shared object that is written to <twinmem/placement/plugin.h>. Loading runs
/// its code. Throws PolicyError if the file is not a plug-in of this version.
TWINMEM_API std::shared_ptr<PlacementPolicy> load_policy(const std::filesystem::path& path,
                                                         const std::string& options = "");
/// The same for a plug-in that is part of the program.
TWINMEM_API std::shared_ptr<PlacementPolicy> load_policy(const twinmem_policy& plugin,
                                                         const std::string& options = "");

/// A policy given as a text for `make_policy`, or as an object.
class PolicyChoice {
 public:
  PolicyChoice(const char* text) : policy_(make_policy(text)) {}
  PolicyChoice(const std::string& text) : policy_(make_policy(text)) {}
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

/// Evicts the tensor that has gone unused for longest.
class TWINMEM_API Lru final : public PlacementPolicy {
 public:
  std::vector<TensorId> evict(const EvictionRequest& request) override;
  [[nodiscard]] std::string name() const override { return "lru"; }
};

/// Keeps model data within a fixed number of bytes. Victims go as under `Gemini`.
class TWINMEM_API Const final : public PlacementPolicy {
 public:
  /// A fraction is of the capacity. By default the budget is the room in the tightest period.
  explicit Const(std::optional<Size> budget = std::nullopt) : budget_(budget) {}

  std::vector<TensorId> evict(const EvictionRequest& request) override;
  std::int64_t budget_bytes(const PlacementContext& context) override;
  [[nodiscard]] std::string name() const override { return "const"; }

 private:
  std::optional<Size> budget_;
  std::shared_ptr<const Trace> trace_;
  std::int64_t peak_non_model_bytes_ = 0;
};

struct GeminiOptions {
  /// The share of the capacity that warm-up leaves to other data, in [0, 1].
  double warmup_non_model_ratio = 0.8;
  /// The share of the capacity that later iterations fill, in (0, 1].
  double steady_cap_ratio = 0.9;
};

/// The rule of ColossalAI's Gemini. Warm-up keeps model data to a share of the capacity, and evicts
/// in order of registration. Later iterations fill what the traced non-model data leaves, and evict
/// by furthest next use within the iteration. It never prefetches.
class TWINMEM_API Gemini final : public PlacementPolicy {
 public:
  explicit Gemini(const GeminiOptions& options = {});

  std::vector<TensorId> evict(const EvictionRequest& request) override;
  std::int64_t budget_bytes(const PlacementContext& context) override;
  [[nodiscard]] std::string name() const override { return "gemini"; }

 private:
  GeminiOptions options_;
};

/// Shares of the bytes, in [0, 1].
struct StaticOptions {
  double offload_param_frac = 0;
  double offload_optim_frac = 1;
};

/// Keeps fixed shares of the weights and of the optimizer state on the host between their uses,
/// spread evenly over the model. The rest leaves only if the limits leave no choice.
class TWINMEM_API Static final : public PlacementPolicy {
 public:
  explicit Static(const StaticOptions& options = {});
  ~Static() override;

  std::vector<TensorId> evict(const EvictionRequest& request) override;
  std::int64_t budget_bytes(const PlacementContext& context) override;
  [[nodiscard]] std::string name() const override { return "static"; }

 private:
  class Homes;
  std::unique_ptr<Homes> homes_;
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
  [[nodiscard]] bool places_activations() const override { return true; }
  [[nodiscard]] bool follows_passes() const override { return true; }

 private:
  class Follower;
  void choose_follower(const PlacementContext& context);

  /// One for each of the latest traces. The first is in use.
  std::vector<std::unique_ptr<Follower>> followers_;
};

}  // namespace policies
}  // namespace twinmem
