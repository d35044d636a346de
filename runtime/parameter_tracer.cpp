#include <absl/container/flat_hash_set.h>

#include <twinmem/runtime/detail/measuring/op_recorder.h>
#include <twinmem/runtime/detail/measuring/stand_ins.h>
#include <twinmem/runtime/parameter_tracer.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem {

using detail::fail;
using detail::Lock;

namespace {

std::vector<std::int64_t> column(const detail::OpRecorder& recorder,
                                 std::int64_t TracedOp::* field) {
  const Lock lock;
  std::vector<std::int64_t> values;
  values.reserve(recorder.ops().size());
  for (const TracedOp& op : recorder.ops()) values.push_back(op.*field);
  return values;
}

}  // namespace

ParameterTracer::ParameterTracer(ModelTensors model, ParameterTracerOptions options)
    : model_(std::move(model)),
      options_(std::move(options)),
      recorder_(std::make_shared<detail::OpRecorder>(options_.device)) {
  if (options_.dtype && !at::isFloatingType(*options_.dtype)) {
    fail<InvalidArgumentError>("the dtype to trace in must be a floating one, not ",
                               c10::toString(*options_.dtype));
  }
}

ParameterTracer::~ParameterTracer() {
  try {
    close();
  } catch (const std::exception& error) {
    detail::log(detail::LogLevel::Warning, "could not end a tracer's run: ", error.what());
  }
}

void ParameterTracer::begin() {
  if (!running()) {
    detail::OpRecorder::check_none_running();
    auto stand_ins = std::make_unique<detail::StandIns>(model_, options_.device, options_.dtype);
    recorder_->start(*stand_ins);
    stand_ins_ = std::move(stand_ins);
  }
  detail::OpRecorder::listen_on_this_thread();
}

at::Tensor ParameterTracer::input(const at::Tensor& tensor) const {
  if (!tensor.defined()) return tensor;
  const at::ScalarType own = tensor.scalar_type();
  const at::ScalarType dtype = tensor.is_floating_point() ? options_.dtype.value_or(own) : own;
  // Detached, so that no gradient reaches the caller's tensor.
  const at::Tensor copy = tensor.detach().to(options_.device.torch_device(), dtype, false, true);
  return copy.set_requires_grad(tensor.requires_grad());
}

void ParameterTracer::backward(const at::Tensor& loss) {
  if (!running()) fail<StateError>("the tracer has no open run. Call its forward before backward");
  try {
    if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad()) {
      fail<InvalidArgumentError>("backward needs a loss of one element that requires a gradient");
    }
    detail::OpRecorder::listen_on_this_thread();
    const auto phase = switch_phase(TrainingPhase::Backward);
    loss.backward();
    recorder_->end_backward_op();
  } catch (...) {
    close();
    throw;
  }
  close();
}

void ParameterTracer::close() {
  if (!running()) return;
  recorder_->stop();
  stand_ins_.reset();
}

void ParameterTracer::add_hook(std::shared_ptr<OpHook> hook) {
  if (!hook) fail<InvalidArgumentError>("add_hook was given no hook");
  const Lock lock;
  recorder_->hooks.push_back(std::move(hook));
}

TrainingPhase ParameterTracer::phase() const {
  return recorder_->phase;
}

std::shared_ptr<void> ParameterTracer::switch_phase(TrainingPhase phase) {
  const TrainingPhase before = recorder_->phase.exchange(phase);
  return {recorder_.get(), [recorder = recorder_, before](void*) { recorder->phase = before; }};
}

std::vector<TracedOp> ParameterTracer::ops() const {
  const Lock lock;
  return recorder_->ops();
}

std::vector<std::int64_t> ParameterTracer::model_data_list() const {
  return column(*recorder_, &TracedOp::model_bytes);
}

std::vector<std::int64_t> ParameterTracer::non_model_data_list() const {
  return column(*recorder_, &TracedOp::non_model_bytes);
}

std::vector<NamedTensor> ParameterTracer::parameter_order() const {
  const Lock lock;
  std::vector<NamedTensor> order;
  absl::flat_hash_set<detail::TensorKey> seen;
  for (const TracedOp& op : recorder_->ops()) {
    for (const NamedTensor& parameter : op.parameters) {
      if (seen.insert(detail::key_of(parameter.tensor)).second) order.push_back(parameter);
    }
  }
  return order;
}

}  // namespace twinmem
