#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <twinmem/tracer/trace.h>

namespace twinmem {

/// One stretch of compute, and the tensors that must be on the device for it.
struct TracePeriod {
  std::vector<TensorId> read;
  std::vector<TensorId> write;
  /// Tensors that come into being on the device, such as gradients.
  std::vector<TensorId> create;
  double seconds = 0;
  std::int64_t non_model_bytes = 0;
  /// For how many periods, this one included, the tensors stay pinned.
  std::int64_t hold = 1;
};

/// Makes the trace of an iteration that was never run. Bad input throws InvalidArgumentError.
class TWINMEM_API TraceBuilder {
 public:
  /// A rate of zero is left to replay's default.
  explicit TraceBuilder(double bytes_per_second = 0, std::int64_t fixed_bytes = 0);

  TensorId add_tensor(std::string name, std::int64_t bytes, TensorKind kind = TensorKind::Other);
  /// An activation that saves `saves_seconds` of recomputation. The trace then `recomputes`.
  TensorId add_kept_result(std::string name, std::int64_t bytes, double saves_seconds);
  void set_recomputes(bool recomputes) { trace_.recomputes = recomputes; }
  void add_period(const TracePeriod& period);
  /// The tensor's payload goes away after the latest period.
  void free(TensorId id);
  [[nodiscard]] Trace build(const TracedLimits& limits = {}) const;

 private:
  void check_id(TensorId id) const;

  /// Until `build`, a use's `released_at` counts periods.
  Trace trace_;
  std::vector<std::int64_t> period_starts_;
};

}  // namespace twinmem
