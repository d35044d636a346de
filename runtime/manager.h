#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <twinmem/runtime/statistics.h>
#include <twinmem/stateful_tensor/device.h>
#include <twinmem/tracer/memory_stats.h>
#include <twinmem/tracer/trace.h>

namespace twinmem {

namespace detail {
class Engine;
}

/// A fraction is of the device's total memory, or for `host_limit` of the machine's RAM.
struct Limits {
  /// The cap on PyTorch's allocator, activations included. It is one per process and device: with
  /// several managers the lowest holds.
  std::optional<Size> memory_limit;
  /// The cap on model data on the device, at any moment.
  std::optional<Size> model_data_limit;
  /// The cap on pinned host memory.
  std::optional<Size> host_limit;
  /// A folder on a fast drive, for what the host cannot hold.
  std::optional<std::filesystem::path> disk;
  /// The cap on what is written there. A fraction is of the free space.
  std::optional<Size> disk_limit;
};

/// What `Runtime` and `StatefulTensorManager` share. Any thread may call it.
class TWINMEM_API Manager {
 public:
  virtual ~Manager() = default;
  Manager(const Manager&) = delete;
  Manager& operator=(const Manager&) = delete;

  /// Ends the iteration and, if it used any tensor, the warm-up.
  virtual void end_iteration();

  /// Bytes moved in both directions so far in this iteration.
  [[nodiscard]] std::int64_t cpu_gpu_move_volume() const;
  /// No value until an iteration has ended.
  [[nodiscard]] std::optional<IterationStats> last_iteration() const;
  /// The last 1,000 iterations, oldest first.
  [[nodiscard]] std::vector<IterationStats> history() const;
  /// Sums and peaks over all iterations, the running one included.
  [[nodiscard]] IterationStats totals() const;
  /// Model data that is at `place` now. A tensor on the device does not count for the host.
  [[nodiscard]] std::int64_t model_bytes(Place place) const;

  [[nodiscard]] std::string policy_name() const;
  [[nodiscard]] bool warmup() const;
  /// The trace that placement follows; null in warm-up. It may wait for the trace's times.
  [[nodiscard]] std::shared_ptr<const Trace> trace() const;
  /// Writes the trace as JSON, for `twinmem replay` or `load_trace`. Throws StateError in warm-up.
  void save_trace(const std::filesystem::path& path) const;
  /// Ends the warm-up with a trace from an earlier run. Tensors are matched by name and kind, so
  /// call it once the model is managed. Throws InvalidArgumentError if the trace is of another
  /// model.
  void load_trace(const std::filesystem::path& path);
  /// The samples of the warm-up iteration.
  [[nodiscard]] MemoryStats memory_stats() const;
  [[nodiscard]] const Device& device() const;

 protected:
  explicit Manager(std::shared_ptr<detail::Engine> engine) : engine_(std::move(engine)) {}

  std::shared_ptr<detail::Engine> engine_;
};

}  // namespace twinmem
