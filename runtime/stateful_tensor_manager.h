#pragma once

#include <memory>

#include <twinmem/placement/policies.h>
#include <twinmem/runtime/manager.h>
#include <twinmem/stateful_tensor/ledger.h>
#include <twinmem/stateful_tensor/stateful_tensor.h>

namespace twinmem {

namespace detail {
class TensorRegistry;
}

/// Places stateful tensors for a loop that owns them, with no module and no hooks.
///
/// The loop moves tensors to `Compute`, calls `adjust_layout`, computes, and moves them back to a
/// `Hold` state. When the manager goes, its tensors keep their payloads where they are.
class TWINMEM_API StatefulTensorManager final : public Manager {
 public:
  explicit StatefulTensorManager(const Device& device, const PolicyChoice& policy = "auto",
                                 const Limits& limits = {});
  ~StatefulTensorManager() override;

  /// Returns the tensor's id. Registering it again changes nothing.
  TensorId register_tensor(const std::shared_ptr<StatefulTensor>& tensor);
  /// The tensor keeps its payload, where it is.
  void unregister_tensor(const std::shared_ptr<StatefulTensor>& tensor);

  /// Evicts held tensors as the policy says, and brings every `Compute` tensor to the device.
  void adjust_layout();
  /// Gemini's name for `end_iteration`.
  void reset() { end_iteration(); }

  [[nodiscard]] Ledger ledger() const;

 private:
  std::shared_ptr<detail::TensorRegistry> registry_;
};

}  // namespace twinmem
