#pragma once

#include <vector>

#include <ATen/core/ivalue.h>

#include <twinmem/runtime/detail/torch/op_table.h>

namespace c10 {
struct FunctionSchema;
}

namespace twinmem::detail {

using Stack = std::vector<c10::IValue>;

/// Calls `visit` with `value` if it is a tensor, or with each tensor in it if it is a list.
template <typename Visit>
void each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) each_tensor(element, visit);
  }
}

/// An op that has not run yet. Running it replaces the arguments on the stack by its results.
struct OpCall {
  const c10::FunctionSchema& schema;
  const OpInfo& info;
  Stack& stack;

  [[nodiscard]] c10::ArrayRef<c10::IValue> arguments() const {
    return c10::ArrayRef<c10::IValue>(stack).slice(stack.size() - info.writes.size());
  }
};

}  // namespace twinmem::detail
