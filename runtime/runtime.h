#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include <twinmem/placement/policies.h>
#include <twinmem/runtime/manager.h>
#include <twinmem/runtime/optimizer.h>

namespace twinmem {

namespace detail {
class RuntimeCore;
}

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

/// A model, as far as twinmem is concerned.
struct ModelTensors {
  std::vector<NamedTensor> weights;
  /// They stay on the device, and count against the limits.
  std::vector<NamedTensor> buffers;
};

/// The weights and buffers of a `torch::nn::Module`, or of a holder of one.
template <typename Module>
ModelTensors model_tensors(Module& model) {
  if constexpr (requires { model->named_parameters(); }) {
    return model_tensors(*model);
  } else {
    ModelTensors tensors;
    for (const auto& item : model.named_parameters()) {
      if (item.value().defined()) tensors.weights.push_back({item.key(), item.value()});
    }
    for (const auto& item : model.named_buffers()) {
      if (item.value().defined()) tensors.buffers.push_back({item.key(), item.value()});
    }
    return tensors;
  }
}

enum class ActivationMode : std::uint8_t {
  /// They are placed when memory is short, if the policy places activations.
  Auto,
  /// They stay on the device, as in plain PyTorch.
  Resident
};

struct ManageOptions {
  Device device = "auto";
  /// See `Limits`.
  std::optional<Size> memory_limit;
  std::optional<Size> model_data_limit;
  std::optional<Size> host_limit;
  PolicyChoice policy = "auto";
  /// A checkpoint or safetensors files to stream the model's values from. The model may then be on
  /// the meta device.
  std::optional<std::filesystem::path> weights;
  ActivationMode activations = ActivationMode::Auto;
  /// See `Limits`.
  std::optional<std::filesystem::path> disk;
  std::optional<Size> disk_limit;
};

/// Places a model's weights, gradients and optimizer state while an ordinary training loop runs.
/// The tensors stay the same objects and appear to be on the device at all times.
class TWINMEM_API Runtime final : public Manager {
 public:
  Runtime(const ModelTensors& model, const ManageOptions& options);
  /// Closes the runtime.
  ~Runtime() override;

  /// Puts another module, such as a teacher, under the same limits and in the same plan. It is in
  /// checkpoints, under `name`, if an optimizer steps it or anything has written it.
  template <typename Module>
  void manage_module(Module& module, const std::string& name) {
    add_member(model_tensors(module), name);
  }
  /// The same for tensors that belong to no module, such as an average of the weights. They replace
  /// any that had this name.
  void manage_tensors(const std::vector<at::Tensor>& tensors, const std::string& name);

  /// Calls `optimizer.step()`, managing the state that it creates, and ends the iteration.
  /// LibTorch's optimizers have no hooks, so this takes the place of their `step`.
  template <typename Optimizer>
  void step(Optimizer& optimizer) {
    {
      const std::shared_ptr<void> stepping = begin_step();
      optimizer.step();
    }
    end_iteration();
  }
  void end_iteration() override;

  /// While the token lives, the tensors that this thread saves for backward can leave the device
  /// too. Hold it around the forward pass. It is not needed around backward.
  [[nodiscard]] std::shared_ptr<void> place_activations();

  /// Keeps `tensors` on the device while the token lives, for code that takes raw pointers. Pass
  /// `write` if that code writes them.
  [[nodiscard]] std::shared_ptr<void> use(const std::vector<at::Tensor>& tensors,
                                          bool write = false);

  /// Writes the weights, the buffers and any further `state` as a checkpoint. The one
  /// that was in `folder` stays whole until the new one is.
  void save(const std::filesystem::path& folder, const std::vector<NamedTensor>& state = {});
  /// The same, with twinmem's optimizers and PyTorch's random state. Python resumes from it too.
  void save(const std::filesystem::path& folder, const optim::Optimizers& optimizers,
            const std::vector<NamedTensor>& state = {});
  /// Reads a checkpoint or safetensors files into the weights, the buffers and `state`. Nothing
  /// changes unless all of them are there and whole.
  void load(const std::filesystem::path& path, const std::vector<NamedTensor>& state = {});
  /// The same, with the optimizers' state and settings and the random state. Training then goes on
  /// with the bits that it would have had after the save.
  void load(const std::filesystem::path& path, const optim::Optimizers& optimizers,
            const std::vector<NamedTensor>& state = {});

  /// Moves all model data that is not in use to the host. It comes back as it is needed.
  void suspend();

  /// Gives back ordinary tensors, all memory and the allocator's cap. The tensors return to the
  /// device they came from, or to the CPU if they do not fit there. Statistics stay readable.
  void close();
  [[nodiscard]] bool closed() const;

  [[nodiscard]] detail::RuntimeCore& core() const { return *core_; }

 private:
  std::shared_ptr<void> begin_step();
  void add_member(ModelTensors member, const std::string& name, bool replaces = false);

  std::shared_ptr<detail::RuntimeCore> core_;
  ModelTensors model_;
};

/// Puts a `torch::nn::Module`, or a holder of one, under a new runtime. The model changes in place.
template <typename Module>
std::unique_ptr<Runtime> manage(Module& model, const ManageOptions& options = {}) {
  return std::make_unique<Runtime>(model_tensors(model), options);
}

/// An op from outside PyTorch is taken to write all its arguments, so a frozen weight that it reads
/// is copied back at each eviction. This has twinmem believe the schemas of the ops in
/// `op_namespace` instead, for the rest of the process.
TWINMEM_API void trust_ops(const std::string& op_namespace);

}  // namespace twinmem
