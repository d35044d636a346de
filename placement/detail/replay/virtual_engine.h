#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <twinmem/placement/detail/planner.h>
#include <twinmem/placement/detail/schedule/gaps.h>
#include <twinmem/placement/replay.h>

namespace twinmem::detail {

/// Stands in for the runtime's engine: the same planner and books, but a clock where that has
/// streams.
///
/// A copy starts once compute has reached the point where it was ordered and its link is free.
/// Compute waits for a tensor's fetch before using it, and for all its copies before writing,
/// dropping or freeing it. Device memory is taken when a fetch is ordered.
class VirtualEngine {
 public:
  /// What one iteration hands to the next.
  struct State {
    /// A hash of which tensors are on the device, and which are dirty.
    std::uint64_t layout = 0;
    double h2d_backlog_seconds = 0;
    double d2h_backlog_seconds = 0;
  };

  /// All tensors start on the host, and the trace stands in for the warm-up.
  VirtualEngine(std::shared_ptr<const Trace> trace, const PolicyChoice& policy,
                const ReplayOptions& options);

  /// Runs the passes that are `taken`, or with none the whole trace.
  ReplayResult run_iteration(std::span<const TakenPass> taken);
  [[nodiscard]] State state() const;

 private:
  struct Tensor {
    /// When its latest copy in each direction ends.
    double arrives_at = 0;
    double leaves_at = 0;
    double resident_since = 0;
    /// The use that pins it.
    std::int64_t use = -1;
    /// It was made on the device, so bringing it there takes no copy.
    bool born = false;
  };

  void release_until(std::int64_t index);
  void use(std::int64_t index);
  void free(TensorId id);
  void run_uses(std::int64_t first, std::int64_t end);
  void run_period(std::int64_t first, std::int64_t last);
  void fetch(TensorId id);
  void write_back(TensorId id);
  void vacate(TensorId id);
  void wait(TensorId id, double until);
  void note(std::vector<Timeline::Span>& spans, TensorId id, double start, double end) const;

  std::shared_ptr<const Trace> trace_;
  /// The trace for each size class that has been asked for, and the one of the running pass.
  std::array<std::shared_ptr<const Trace>, kSizeClassCount> sized_;
  std::int32_t size_class_ = 0;
  PlacementLimits limits_;
  bool keeps_timeline_;
  /// Replay records no uses in it, so the trace stays as it is.
  Residency residency_{0};
  Planner planner_;
  Link h2d_;
  Link d2h_;
  std::vector<Tensor> tensors_;
  /// The uses in order of release, and how many of them are released by now.
  std::vector<std::int32_t> releases_;
  std::size_t released_ = 0;
  /// The compute stream's clock. Each iteration starts at zero.
  double now_ = 0;
  ReplayResult result_;
};

}  // namespace twinmem::detail
