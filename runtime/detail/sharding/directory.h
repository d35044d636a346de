#pragma once

#include <absl/container/flat_hash_map.h>
#include <c10/core/Storage.h>

#include <twinmem/runtime/detail/sharding/hooks.h>

namespace twinmem::detail {

class Sharder;
struct ShardedWeight;

/// Knows the storages of all sharded weights and of their gradients' shares, and gives the ops on
/// them their meaning across ranks. Calls need the Lock, but for `run`.
class Directory final : public ShardHooks {
 public:
  /// Both are null for a tensor that is not known.
  struct Owner {
    Sharder* sharder = nullptr;
    ShardedWeight* weight = nullptr;
  };

  /// The first call installs it as the hooks.
  static Directory& get();

  void add_whole(Sharder& sharder, ShardedWeight& weight);
  void add_gradient(Sharder& sharder, ShardedWeight& weight, const at::Tensor& share);
  void remove(const Sharder& sharder);
  [[nodiscard]] Owner whole_of(const at::Tensor& tensor) const;
  [[nodiscard]] Owner gradient_of(const at::Tensor& tensor) const;

  [[nodiscard]] bool is_sharded(const at::Tensor& tensor) const override;
  std::shared_ptr<void> gather(const at::Tensor& tensor, Access access) override;
  void run(const c10::OperatorHandle& op, const OpInfo& info, std::vector<c10::IValue>& stack,
           c10::function_ref<void()> run_locally) override;

 private:
  struct Entry {
    Owner owner;
    /// Keeps the address from being used again.
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  };
  using Entries = absl::flat_hash_map<const c10::StorageImpl*, Entry>;

  static Owner find(const Entries& entries, const at::Tensor& tensor);

  Entries wholes_;
  Entries gradients_;
};

}  // namespace twinmem::detail
