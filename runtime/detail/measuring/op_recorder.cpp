#include <algorithm>

#include <ATen/core/dispatch/Dispatcher.h>
#include <absl/cleanup/cleanup.h>
#include <torch/library.h>

#include <twinmem/runtime/detail/measuring/op_recorder.h>
#include <twinmem/runtime/detail/measuring/stand_ins.h>
#include <twinmem/runtime/detail/torch/autograd.h>
#include <twinmem/runtime/detail/torch/key.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {
namespace {

/// Guarded by the Lock.
OpRecorder* running = nullptr;

/// Views, queries, and ops that take only a tensor's shape or dtype. If one of them copies after
/// all, as `reshape` may, the op that it calls for that is seen.
bool reads_no_values(const c10::FunctionSchema& schema) {
  if (schema.is_mutable()) return false;
  const std::string_view name = schema.name();
  const auto& results = schema.returns();
  if (!name.starts_with("aten::")) return false;
  if (results.empty() || results[0].alias_info() != nullptr) return true;
  const c10::TypeKind kind = results[0].type()->kind();
  return (kind != c10::TypeKind::TensorType && kind != c10::TypeKind::ListType) ||
         name.ends_with("_like") || name.ends_with("_as") || name.starts_with("aten::new_");
}

std::int64_t size_of(const NamedTensor& named) {
  return static_cast<std::int64_t>(named.tensor.nbytes());
}

}  // namespace

void OpRecorder::check_none_running() {
  const Lock lock;
  if (running == nullptr) return;
  fail<StateError>("another parameter tracer is in a run. Call its backward or close it first");
}

void OpRecorder::listen_on_this_thread() {
  set_tracer_key_on_this_thread(true);
}

void OpRecorder::start(StandIns& model) {
  const Lock lock;
  check_none_running();
  install_fallback(kTracerKey, torch::CppFunction::makeFromBoxedFunction<&intercept>(),
                   "the parameter tracer");
  ops_.clear();
  monitor_.clear();
  for (const NamedTensor& weight : model.weights()) {
    const std::size_t index = parameters_.size();
    parameters_.push_back({weight});
    by_storage_[storage_key(weight.tensor)].push_back(index);
    if (!weight.tensor.requires_grad() || !weight.tensor.is_leaf()) continue;
    set_gradient_callback(weight.tensor, [this, index](const at::Tensor& owner, bool /*is_new*/) {
      const Lock inner;
      owner.mutable_grad().reset();
      parameters_[index].arrived = true;
      set_pending(parameters_[index], false);
    });
  }
  model_ = &model;
  running = this;
}

void OpRecorder::stop() {
  const Lock lock;
  if (in_hook_) fail<StateError>("a hook cannot end the run of its tracer. Throw to abort it");
  set_tracer_key_on_this_thread(false);
  end_period();
  for (const Parameter& parameter : parameters_) {
    set_gradient_callback(parameter.named.tensor, nullptr);
  }
  parameters_.clear();
  by_storage_.clear();
  calls_.clear();
  backward_op_.reset();
  pending_bytes_ = 0;
  model_ = nullptr;
  running = nullptr;
}

void OpRecorder::intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const c10::DispatchKeySet below =
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kTracerKey);
  std::shared_ptr<OpRecorder> recorder;
  {
    const Lock lock;
    if (running != nullptr) recorder = running->shared_from_this();
  }
  if (!recorder || reads_no_values(op.schema())) {
    op.redispatchBoxed(below, stack);
    return;
  }
  try {
    recorder->run(op, below, *stack);
  } catch (const Error& error) {
    rethrow_through_torch(error);
  }
}

void OpRecorder::add_operands(const c10::IValue& value, std::vector<Operand>& operands) const {
  if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) add_operands(element, operands);
  }
  if (!value.isTensor() || !value.toTensor().defined() || !value.toTensor().has_storage()) return;
  const at::Tensor& tensor = value.toTensor();
  const auto found = by_storage_.find(storage_key(tensor));
  if (found == by_storage_.end()) return;
  // Parameters can share a storage. A view of it stands for them all.
  const std::vector<std::size_t>& sharers = found->second;
  const auto is_it = [&](std::size_t i) { return parameters_[i].named.tensor.is_same(tensor); };
  const bool exact = std::ranges::any_of(sharers, is_it);
  for (const std::size_t index : sharers) {
    if (exact && !is_it(index)) continue;
    auto known = std::ranges::find(operands, index, &Operand::parameter);
    if (known == operands.end()) known = operands.insert(known, {index});
    known->trainable = known->trainable || tensor.requires_grad();
  }
}

void OpRecorder::run(const c10::OperatorHandle& op, c10::DispatchKeySet below, Stack& stack) {
  // A recomputation has gradients enabled, and the work of backward itself has not.
  const bool backward = running_backward_id() >= 0 && !c10::GradMode::is_enabled();
  std::shared_ptr<Call> call;
  {
    const Lock lock;
    const std::uint64_t node = running_node_number();
    if (backward_op_ && node != UINT64_MAX &&
        (node < backward_op_->first_node || node >= backward_op_->end_node)) {
      end_backward_op();
    }
    std::vector<Operand> operands;
    for (const c10::IValue& value : torch::jit::last(stack, op.schema().arguments().size())) {
      add_operands(value, operands);
    }
    if (!operands.empty() && !(backward && resume_backward_op(operands))) {
      call = std::make_shared<Call>(Call{op.schema().name(), std::move(operands)});
      // The backward of a custom function reads parameters that no traced forward stands for.
      if (backward) {
        begin_backward_op(call);
        call->first_node = node;
        call->end_node = node + 1;
        call.reset();
      } else {
        begin_op(*call, false);
        call->first_node = next_node_number();
      }
    }
  }
  if (!call) {
    op.redispatchBoxed(below, &stack);
    return;
  }
  try {
    const WithoutKeys outermost_only(kTracerKey);
    op.redispatchBoxed(below, &stack);
  } catch (const std::exception&) {
    // This is also how a recomputation ends once it has what it needs.
    end_forward_op(call, {});
    throw;
  }
  end_forward_op(call, torch::jit::last(stack, op.schema().returns().size()));
}

bool OpRecorder::resume_backward_op(const std::vector<Operand>& operands) {
  const auto is_own = [&](const Operand& operand) {
    const std::vector<Operand>& own = backward_op_->operands;
    return std::ranges::find(own, operand.parameter, &Operand::parameter) != own.end();
  };
  if (!backward_op_ || !std::ranges::all_of(operands, is_own)) return false;
  if (measured_ != backward_op_->entry) switch_to(backward_op_->entry);
  return true;
}

void OpRecorder::begin_op(Call& call, bool backward) {
  TracedOp op{
      .name = call.name, .backward = backward, .phase = phase, .model_bytes = pending_bytes_};
  for (const Operand& operand : call.operands) {
    const NamedTensor& named = op.parameters.emplace_back(parameters_[operand.parameter].named);
    op.model_bytes += (backward && operand.trainable ? 2 : 1) * size_of(named);
  }
  call.entry = ops_.size();
  ops_.push_back(std::move(op));
  switch_to(call.entry);
  call_hooks(backward ? &OpHook::pre_backward : &OpHook::pre_forward, call.entry);
}

void OpRecorder::end_forward_op(const std::shared_ptr<Call>& call,
                                c10::ArrayRef<c10::IValue> results) {
  const Lock lock;
  call->end_node = next_node_number();
  calls_.push_back(call);
  const auto watch = [&](const c10::IValue& result) {
    if (!result.isTensor()) return;
    before_backward_of(result.toTensor(), call->first_node, [this, weak = std::weak_ptr(call)] {
      const Lock inner;
      const auto alive = weak.lock();
      if (alive && alive->backward_id != running_backward_id()) begin_backward_op(alive);
    });
  };
  for (const c10::IValue& result : results) {
    watch(result);
    if (result.isList()) std::ranges::for_each(result.toListRef(), watch);
  }
  call_hooks(&OpHook::post_forward, call->entry);
}

void OpRecorder::begin_backward_op(const std::shared_ptr<Call>& call) {
  end_backward_op();
  call->backward_id = running_backward_id();
  for (const Operand& operand : call->operands) parameters_[operand.parameter].arrived = false;
  begin_op(*call, true);
  backward_op_ = call;
}

void OpRecorder::end_backward_op() {
  const Lock lock;
  const std::shared_ptr<Call> call = std::exchange(backward_op_, nullptr);
  if (!call) return;
  for (const Operand& operand : call->operands) {
    Parameter& parameter = parameters_[operand.parameter];
    if (operand.trainable && !parameter.arrived) set_pending(parameter, true);
  }
  call_hooks(&OpHook::post_backward, call->entry);
}

void OpRecorder::switch_to(std::size_t entry) {
  const WithoutKeys untraced(kTracerKey);
  end_period();
  std::vector<at::Tensor> tensors;
  for (const NamedTensor& named : ops_[entry].parameters) tensors.push_back(named.tensor);
  pins_ = model_->runtime().use(tensors);
  monitor_.start();
  measured_ = entry;
}

void OpRecorder::end_period() {
  pins_.reset();
  if (!measured_) return;
  TracedOp& op = ops_[*std::exchange(measured_, std::nullopt)];
  op.non_model_bytes = std::max(op.non_model_bytes, monitor_.finish() - op.model_bytes);
}

void OpRecorder::set_pending(Parameter& parameter, bool pending) {
  if (std::exchange(parameter.pending, pending) == pending) return;
  pending_bytes_ += (pending ? 1 : -1) * size_of(parameter.named);
}

void OpRecorder::call_hooks(void (OpHook::*hook)(const TracedOp&), std::size_t entry) {
  const WithoutKeys untraced(kTracerKey);
  in_hook_ = true;
  const absl::Cleanup done = [this] { in_hook_ = false; };
  // A copy, since a hook may add another.
  for (const auto& each : std::vector(hooks)) ((*each).*hook)(ops_[entry]);
}

}  // namespace twinmem::detail
