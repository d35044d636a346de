#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include <twinmem/stateful_tensor/errors.h>

namespace twinmem {
namespace detail {
class DeferredUpdates;
class SavedGroups;
struct UpdateGroup;
}  // namespace detail

namespace optim {

/// The base of twinmem's own optimizers. One finds the runtimes that manage its parameters by
/// itself. There, `step` only queues the updates, and each weight's next use waits for its own. A
/// step whose gradients are not finite changes nothing but the loss scale. For a sharded model, the
/// norm and that decision cover all ranks.
class TWINMEM_API Optimizer {
 public:
  /// Runs the updates that are still queued.
  virtual ~Optimizer();
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;

  /// `gradient_scale`, an fp32 scalar on the device, is a further factor that the loss was scaled
  /// by.
  void step(const at::Tensor& gradient_scale = {});
  /// Launches all queued updates. No result depends on calling it.
  void flush();

  /// `loss` times the loss scale, to call backward on.
  [[nodiscard]] at::Tensor scale_loss(const at::Tensor& loss) const;
  /// The unscaled norm of the last step before clipping, as a scalar on the device. Reading it
  /// waits for backward and for no update. Undefined before the first step.
  [[nodiscard]] at::Tensor last_grad_norm() const;
  /// The fraction of the elements that the CPU updates now.
  [[nodiscard]] double cpu_share() const;

  [[nodiscard]] detail::DeferredUpdates& core() const { return *core_; }

 protected:
  explicit Optimizer(std::shared_ptr<detail::DeferredUpdates> core) : core_(std::move(core)) {}

 private:
  friend detail::SavedGroups;

  /// The parameter groups, each with the rule that its present settings make.
  [[nodiscard]] virtual std::vector<detail::UpdateGroup> update_groups() const = 0;
  /// The name of the class, which a checkpoint records.
  [[nodiscard]] virtual std::string class_name() const = 0;
  /// A group's settings as a JSON object, under the names that the Python class gives them.
  [[nodiscard]] virtual std::string group_settings(std::size_t group) const = 0;
  /// Checks such an object, and returns the call that applies it.
  [[nodiscard]] virtual std::function<void()> read_group_settings(std::size_t group,
                                                                  const std::string& json) = 0;

  std::shared_ptr<detail::DeferredUpdates> core_;
};

/// An argument that takes one optimizer, or several in braces.
class Optimizers {
 public:
  template <std::derived_from<Optimizer>... More>
  Optimizers(Optimizer& first, More&... more) : list_{&first, &more...} {}

  [[nodiscard]] const std::vector<Optimizer*>& list() const { return list_; }

 private:
  std::vector<Optimizer*> list_;
};

}  // namespace optim
}  // namespace twinmem
