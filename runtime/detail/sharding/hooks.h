#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include <c10/util/FunctionRef.h>

#include <twinmem/tracer/trace.h>

namespace at {
class Tensor;
}
namespace c10 {
struct IValue;
class OperatorHandle;
}  // namespace c10

namespace twinmem::detail {

struct OpInfo;

/// Where sharding joins the runtime.
class ShardHooks {
 public:
  virtual ~ShardHooks() = default;

  /// Whether `tensor` is a sharded weight in its whole shape, or a view of one. Needs the Lock.
  [[nodiscard]] virtual bool is_sharded(const at::Tensor& tensor) const = 0;
  /// Gathers a sharded weight, which is an ordinary managed tensor for as long as the token lives.
  /// Null for any other tensor. Needs the Lock.
  virtual std::shared_ptr<void> gather(const at::Tensor& tensor, Access access) = 0;
  /// Runs an op, by `run_locally` unless its result must cover all ranks.
  virtual void run(const c10::OperatorHandle& op, const OpInfo& info,
                   std::vector<c10::IValue>& stack, c10::function_ref<void()> run_locally) = 0;
};

/// Null until the process shards a model.
inline std::atomic<ShardHooks*> shard_hooks{nullptr};

}  // namespace twinmem::detail
