#include <array>
#include <iterator>

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/accumulate.h>
#include <c10/util/hash.h>
#include <torch/library.h>

#include <twinmem/runtime/detail/torch/costly_ops.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {
namespace {

/// Every op passes this key on its way to the device's kernel, and only factories use it.
constexpr c10::DispatchKey kLastKey = c10::DispatchKey::BackendSelect;
constexpr std::array kOps = {"mm",
                             "addmm",
                             "bmm",
                             "baddbmm",
                             "convolution",
                             "_scaled_dot_product_flash_attention",
                             "_scaled_dot_product_flash_attention_for_cpu",
                             "_scaled_dot_product_efficient_attention",
                             "_scaled_dot_product_cudnn_attention"};

void (*handler)(CostlyOp&) = nullptr;

void intercept_costly(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const auto run = [&] {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kLastKey),
                       stack);
  };
  // Sparse, nested and meta tensors have none of these keys as their highest.
  const c10::DispatchKey kernel = keys.remove(kLastKey).highestPriorityTypeId();
  if (kernel != c10::DispatchKey::CPU && kernel != c10::DispatchKey::CUDA) return run();
  try {
    CostlyOp costly(op.schema(), *stack, run);
    handler(costly);
  } catch (const Error& error) {
    rethrow_through_torch(error);
  }
}

double elements(const c10::IValue& tensor) {
  return static_cast<double>(tensor.toTensor().numel());
}

/// One for a dimension that is missing or empty, since the op itself has yet to check its input.
double extent(const c10::IValue& value, std::int64_t dimension) {
  const at::Tensor& tensor = value.toTensor();
  return tensor.dim() < 2 ? 1
                          : static_cast<double>(std::max<std::int64_t>(tensor.size(dimension), 1));
}

std::size_t hash_of(const c10::IValue& value) {
  std::size_t hash = 0;
  const auto add = [&](std::size_t part) { hash = c10::hash_combine(hash, part); };
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined()) return 0;
    add(static_cast<std::size_t>(tensor.scalar_type()));
    for (const auto list : {tensor.sizes(), tensor.strides()}) {
      for (const std::int64_t each : list) add(each);
    }
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) add(hash_of(element));
  } else if (value.isInt() || value.isDouble() || value.isBool()) {
    add(c10::IValue::hash(value));
  }
  return hash;
}

}  // namespace

std::string_view CostlyOp::name() const {
  return std::string_view(schema_.name()).substr(std::string_view("aten::").size());
}

c10::ArrayRef<c10::IValue> CostlyOp::arguments() const {
  return torch::jit::last(stack_, schema_.arguments().size());
}

c10::ArrayRef<c10::IValue> CostlyOp::results() const {
  return torch::jit::last(stack_, schema_.returns().size());
}

const c10::IValue& CostlyOp::argument(std::string_view name) const {
  return arguments().at(schema_.argumentIndexWithName(name).value_or(-1));
}

const at::Tensor& CostlyOp::first_argument() const {
  return arguments().front().toTensor();
}

double CostlyOp::flops() const {
  if (name().ends_with("mm")) {
    const std::size_t left = name().find("add") == std::string_view::npos ? 0 : 1;
    return 2 * elements(arguments()[left]) * extent(arguments()[left + 1], -1);
  }
  if (name() == "convolution") {
    const c10::IValue& input = argument("input");
    const auto step = argument("transposed").toBool()
                          ? 1
                          : c10::multiply_integers(argument("stride").toIntVector());
    return 2 * elements(input) / extent(input, 1) * elements(argument("weight")) /
           static_cast<double>(std::max<std::int64_t>(step, 1));
  }
  if (argument("dropout_p").toDouble() != 0) return 0;
  return (argument("is_causal").toBool() ? 2 : 4) * elements(argument("query")) *
         extent(argument("key"), -2);
}

std::size_t CostlyOp::signature() const {
  std::size_t hash = std::hash<const void*>()(&schema_);
  for (const c10::IValue& value : arguments()) hash = c10::hash_combine(hash, hash_of(value));
  return hash;
}

void CostlyOp::answer(Stack results) {
  torch::jit::drop(stack_, schema_.arguments().size());
  std::ranges::move(results, std::back_inserter(stack_));
}

void intercept_costly_ops(void (*new_handler)(CostlyOp& op)) {
  Lock::check_held();
  if (handler != nullptr) return;
  handler = new_handler;
  // Never destroyed, since another thread may be inside one of these ops at any time.
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", kLastKey, __FILE__, __LINE__);
  for (const char* name : kOps) {
    library->impl(name, torch::CppFunction::makeFromBoxedFunction<&intercept_costly>());
  }
}

}  // namespace twinmem::detail
