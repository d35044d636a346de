#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <twinmem/runtime/runtime.h>

namespace twinmem {

namespace detail {
class OpRecorder;
class StandIns;
}  // namespace detail

enum class TrainingPhase : std::uint8_t { Forward, Backward };

/// The forward or the backward of one PyTorch op that takes parameters.
struct TracedOp {
  /// "aten::linear".
  std::string name;
  bool backward = false;
  /// The phase in which it ran. A recomputation is a forward op in the backward phase.
  TrainingPhase phase = TrainingPhase::Forward;
  std::vector<NamedTensor> parameters;
  /// Its parameters, the gradients that are still pending, and in backward its own gradients.
  std::int64_t model_bytes = 0;
  /// The peak of device memory until the next op, less `model_bytes`. Known once that op begins.
  std::int64_t non_model_bytes = 0;
};

/// Is called around each traced op. Ops that a hook runs are not traced.
class TWINMEM_API OpHook {
 public:
  virtual ~OpHook() = default;
  virtual void pre_forward(const TracedOp& /*op*/) {}
  virtual void post_forward(const TracedOp& /*op*/) {}
  virtual void pre_backward(const TracedOp& /*op*/) {}
  virtual void post_backward(const TracedOp& /*op*/) {}
};

struct ParameterTracerOptions {
  Device device = "auto";
  /// For floating parameters, buffers and inputs. By default each keeps its own.
  std::optional<at::ScalarType> dtype;
};

/// Measures what each op of a model needs, although the model does not fit on the device: only the
/// running op's parameters are there, and each gradient is freed as it arrives.
///
/// A run lasts from `forward` until `backward` ends, either throws, or `close` is called. The model
/// computes on copies meanwhile, and then has its weights, gradients and buffers back bit for bit,
/// as the generators have their state. A process has one run at a time, made from one thread.
class TWINMEM_API ParameterTracer {
 public:
  explicit ParameterTracer(ModelTensors model, ParameterTracerOptions options = {});
  /// For a `torch::nn::Module`, or a holder of one.
  template <typename Module>
    requires requires(Module& model) { model.named_buffers(); } ||
             requires(Module& model) { model->named_buffers(); }
  explicit ParameterTracer(Module& model, ParameterTracerOptions options = {})
      : ParameterTracer(tensors_of(model), std::move(options)) {}
  ~ParameterTracer();
  ParameterTracer(const ParameterTracer&) = delete;
  ParameterTracer& operator=(const ParameterTracer&) = delete;

  /// Returns `call(inputs...)`, with each input moved and cast.
  template <typename Call, typename... Inputs>
  auto forward(Call&& call, const Inputs&... inputs) {
    begin();
    try {
      return std::forward<Call>(call)(input(inputs)...);
    } catch (...) {
      close();
      throw;
    }
  }
  /// Runs backward in the backward phase, and ends the run.
  void backward(const at::Tensor& loss);
  /// Starts a run, which clears the lists, unless one is open. `forward` calls it.
  void begin();
  /// A copy of `tensor` on the device, in the traced dtype if it is floating.
  [[nodiscard]] at::Tensor input(const at::Tensor& tensor) const;
  /// Ends the run, if one is open.
  void close();
  [[nodiscard]] bool running() const { return stand_ins_ != nullptr; }

  /// For a model whose tensors have been replaced. It holds from the next run on.
  void set_model(ModelTensors model) { model_ = std::move(model); }
  void add_hook(std::shared_ptr<OpHook> hook);
  [[nodiscard]] TrainingPhase phase() const;
  /// Sets the phase while the token lives.
  [[nodiscard]] std::shared_ptr<void> switch_phase(TrainingPhase phase);

  [[nodiscard]] std::vector<TracedOp> ops() const;
  [[nodiscard]] std::vector<std::int64_t> model_data_list() const;
  [[nodiscard]] std::vector<std::int64_t> non_model_data_list() const;
  /// The parameters that were used, in order of first use.
  [[nodiscard]] std::vector<NamedTensor> parameter_order() const;
  [[nodiscard]] const Device& device() const { return options_.device; }

 private:
  template <typename Module>
  static ModelTensors tensors_of(Module& model) {
    if constexpr (requires { model->named_buffers(); }) {
      return tensors_of(*model);
    } else {
      const auto listed = [](const auto& items) {
        std::vector<NamedTensor> tensors;
        for (const auto& item : items) {
          if (item.value().defined()) tensors.push_back({item.key(), item.value()});
        }
        return tensors;
      };
      return {listed(model.named_parameters()), listed(model.named_buffers())};
    }
  }

  ModelTensors model_;
  ParameterTracerOptions options_;
  std::shared_ptr<detail::OpRecorder> recorder_;
  std::unique_ptr<detail::StandIns> stand_ins_;
};

}  // namespace twinmem
