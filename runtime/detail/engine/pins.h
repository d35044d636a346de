#pragma once

#include <memory>
#include <span>
#include <vector>

#include <absl/container/inlined_vector.h>

#include <twinmem/runtime/detail/engine/engine.h>

namespace at {
class Tensor;
}

namespace twinmem::detail {

/// The block of a managed tensor, or null. Needs the Lock.
Block* block_of(const at::Tensor& tensor);
inline Engine& engine_of(const Block& block) {
  return *static_cast<Engine*>(block.owner());
}

/// Keeps managed tensors on the device until it is released or destroyed, which any thread may do.
/// The tensors may belong to different runtimes. The other calls need the Lock.
class Pins {
 public:
  Pins() = default;
  ~Pins() { release(); }
  Pins(Pins&& other) noexcept
      : by_engine_(std::exchange(other.by_engine_, {})), gathered_(std::move(other.gathered_)) {}
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;

  /// Passes over a tensor that is not managed.
  void add(const at::Tensor& tensor, Access access);
  [[nodiscard]] bool empty() const { return by_engine_.empty(); }
  [[nodiscard]] bool fit() const;
  /// Brings all that was added to the device.
  void acquire();
  void release() noexcept;

 private:
  struct EnginePins {
    std::shared_ptr<Engine> engine;
    absl::InlinedVector<Request, 4> requests;
    bool held = false;
  };

  absl::InlinedVector<EnginePins, 1> by_engine_;
  /// Keeps sharded weights whole, also after `release`.
  std::vector<std::shared_ptr<void>> gathered_;
};

}  // namespace twinmem::detail
