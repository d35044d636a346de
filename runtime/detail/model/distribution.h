#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <twinmem/tracer/trace.h>

namespace twinmem::detail {

struct OpCall;

/// The elements [begin, end) of a weight, in row-major order, that one rank owns.
struct Share {
  std::vector<std::int64_t> whole_shape;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  /// The greatest number that divides each place at which one rank's share ends and another's
  /// begins. It is zero if one rank owns all.
  std::int64_t granule = 0;
};

/// How a runtime's weights are spread over several ranks. It is all that ops, the optimizer and
/// checkpoints know of sharding. A runtime that holds its whole model has none.
class Distribution {
 public:
  virtual ~Distribution() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int ranks() const = 0;

  // These need the Lock.
  /// No value unless `parameter` is one of the sharded Parameters themselves.
  [[nodiscard]] virtual std::optional<Share> share_of(const at::Tensor& parameter) const = 0;
  /// Whether `tensor` is a sharded weight in its whole shape, or a view of one. It has memory only
  /// while it is gathered.
  [[nodiscard]] virtual bool gathers(const at::Tensor& tensor) const = 0;
  /// Makes such a tensor an ordinary managed one for as long as the token lives. It may give up the
  /// Lock to wait for other ranks.
  virtual std::shared_ptr<void> gather(const at::Tensor& tensor, Access access) = 0;
  /// Whether an argument of the op is a sharded weight or a share of a gradient.
  [[nodiscard]] virtual bool concerns(const OpCall& call) const = 0;

  // These take the Lock themselves, and all but the first are collective.
  /// Runs such an op. It calls `run_locally` unless the result must cover all ranks.
  virtual void run_op(const OpCall& call, c10::function_ref<void()> run_locally) = 0;
  /// Adds a small tensor on the device up over the ranks, in place.
  virtual void sum_over_ranks(const at::Tensor& values) = 0;
  /// Waits until all ranks are `doing` the same. Each Parameter then shows its share for as long as
  /// the token lives.
  virtual std::shared_ptr<void> meet_on_shares(const std::string& doing) = 0;
  /// Every rank's `text`, of any length. Call it only after `meet_on_shares`.
  virtual std::vector<std::string> all_gather(const std::string& text) = 0;
};

}  // namespace twinmem::detail
