#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

#include <twinmem/runtime/detail/engine/pins.h>

namespace twinmem::detail {

/// Pins a unit's weights around its forward and backward, for kernels that take raw pointers, and
/// so that they are fetched as a group. These pins give way when an op needs the room: the dispatch
/// key then fetches each tensor on its own. Calls need the Lock.
class Units final : public EngineClient, public std::enable_shared_from_this<Units> {
 public:
  /// One forward of a unit. Its pins last until `leave`, or until it is dropped.
  struct Call {
    std::vector<at::Tensor> tensors;
    std::shared_ptr<Pins> pins;
    std::shared_ptr<void> device_scope;
    std::uint64_t first_node = 0;
    /// The tensors' version counters at the start.
    std::vector<std::uint32_t> versions;
    std::shared_ptr<void> presence;
    std::shared_ptr<void> activation_scope;
  };

  explicit Units(Device device) : device_(std::move(device)) {}

  Call enter(std::vector<at::Tensor> tensors);
  /// With `pin_backward`, the tensors are pinned again when backward reaches one of `outputs`.
  void leave(Call call, const std::vector<at::Tensor>& outputs, bool pin_backward);
  void before_use(Engine& engine, std::span<const Request> requests) override;
  void release_spare_pins() override;
  /// Whether any thread is in the forward of a unit.
  [[nodiscard]] bool inside_forward() const { return presence_.use_count() > 1; }

 private:
  /// One backward call, and the units that it is inside of.
  struct Pass {
    int id = -1;
    std::shared_ptr<void> device_scope;
    std::vector<std::pair<std::shared_ptr<const Call>, std::shared_ptr<Pins>>> inside;
  };

  std::shared_ptr<Pins> pin(const std::vector<at::Tensor>& tensors);
  /// The running backward call, or null. It first unpins the units that backward has finished.
  std::shared_ptr<Pass> advance_pass();
  void enter_backward(const std::shared_ptr<const Call>& call);

  Device device_;
  /// Each running call holds a copy.
  std::shared_ptr<void> presence_ = std::make_shared<bool>();
  std::vector<std::weak_ptr<Pins>> spare_pins_;
  std::vector<std::weak_ptr<Pass>> passes_;
  /// A backward has begun since the last forward outside one.
  bool saw_backward_ = false;
};

}  // namespace twinmem::detail
