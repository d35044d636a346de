#include <mutex>

#include <absl/container/flat_hash_set.h>

#include <twinmem/runtime/detail/measuring/stand_ins.h>
#include <twinmem/runtime/detail/torch/key.h>
#include <twinmem/runtime/detail/torch/random_state.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/torch/internals.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {

class StandIns::Original {
 public:
  Original(at::Tensor tensor, const at::Tensor& stand_in)
      : tensor_(std::move(tensor)), values_(tensor_.tensor_data()) {
    tensor_.set_data(stand_in);
    if (tensor_.is_leaf()) std::swap(gradient_, tensor_.mutable_grad());
  }
  ~Original() {
    tensor_.set_data(values_);
    if (tensor_.is_leaf()) std::swap(gradient_, tensor_.mutable_grad());
  }
  Original(const Original&) = delete;
  Original& operator=(const Original&) = delete;

 private:
  at::Tensor tensor_;
  at::Tensor values_;
  at::Tensor gradient_;
};

class StandIns::RandomState {
 public:
  explicit RandomState(c10::Device device) : device_(device), state_(random_state(device)) {}
  ~RandomState() { set_random_state(device_, state_); }
  RandomState(const RandomState&) = delete;
  RandomState& operator=(const RandomState&) = delete;

 private:
  c10::Device device_;
  at::Tensor state_;
};

StandIns::StandIns(const ModelTensors& model, const Device& device,
                   std::optional<at::ScalarType> dtype) {
  ModelTensors copies;
  absl::flat_hash_set<TensorKey> seen;
  for (const auto list : {&ModelTensors::weights, &ModelTensors::buffers}) {
    for (const auto& [name, tensor] : model.*list) {
      check_dense(tensor, text("tracing ", name).c_str());
      if (tensor.key_set().has(kKey)) {
        fail<StateError>(name, " is managed by a runtime. Trace the model before manage(), or ",
                         "close the runtime first");
      }
      if (!seen.insert(key_of(tensor)).second) continue;
      const at::ScalarType own = tensor.scalar_type();
      const at::ScalarType type = tensor.is_floating_point() ? dtype.value_or(own) : own;
      // The runtime copies each weight into its own memory, but may leave a buffer where it is.
      const bool copy = list == &ModelTensors::buffers;
      (model_.*list).push_back({name, tensor});
      (copies.*list).push_back({name, tensor.tensor_data().to(at::kCPU, type, false, copy)});
    }
  }
  random_states_.push_back(std::make_unique<RandomState>(at::kCPU));
  if (!device.torch_device().is_cpu()) {
    random_states_.push_back(std::make_unique<RandomState>(device.torch_device()));
  }
  runtime_ = std::make_unique<Runtime>(copies, ManageOptions{.device = device, .policy = "cpu"});
  for (const auto list : {&ModelTensors::weights, &ModelTensors::buffers}) {
    for (std::size_t i = 0; i < (copies.*list).size(); ++i) {
      originals_.push_back(
          std::make_unique<Original>((model_.*list)[i].tensor, (copies.*list)[i].tensor));
    }
  }
  device_scope_ = device.scope();
}

StandIns::~StandIns() = default;

}  // namespace twinmem::detail
