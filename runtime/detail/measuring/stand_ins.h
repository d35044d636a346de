#pragma once

#include <memory>
#include <optional>
#include <vector>

#include <twinmem/runtime/runtime.h>

namespace twinmem::detail {

/// While it lives, a model computes on copies of its weights and buffers, under a runtime that
/// keeps nothing on the device between uses. The originals are set aside untouched, with their
/// gradients and the generators' state, and come back at the end.
class StandIns {
 public:
  StandIns(const ModelTensors& model, const Device& device, std::optional<at::ScalarType> dtype);
  ~StandIns();
  StandIns(const StandIns&) = delete;
  StandIns& operator=(const StandIns&) = delete;

  /// Tied weights appear once.
  [[nodiscard]] const std::vector<NamedTensor>& weights() const { return model_.weights; }
  [[nodiscard]] Runtime& runtime() { return *runtime_; }

 private:
  class Original;
  class RandomState;

  // The originals come back before the runtime closes, which then has nothing to copy.
  ModelTensors model_;
  std::vector<std::unique_ptr<RandomState>> random_states_;
  std::unique_ptr<Runtime> runtime_;
  std::vector<std::unique_ptr<Original>> originals_;
  std::shared_ptr<void> device_scope_;
};

}  // namespace twinmem::detail
