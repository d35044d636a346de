#pragma once

#include <cstddef>
#include <string_view>

#include <absl/functional/function_ref.h>

#include <twinmem/runtime/detail/torch/op_call.h>

// Sees attention, matrix products and convolutions on any tensor, below autograd and autocast.
namespace twinmem::detail {

/// One such op that has not run yet.
class CostlyOp {
 public:
  CostlyOp(const c10::FunctionSchema& schema, Stack& stack, absl::FunctionRef<void()> run)
      : schema_(schema), stack_(stack), run_(run) {}

  /// "mm".
  [[nodiscard]] std::string_view name() const;
  [[nodiscard]] const at::Tensor& first_argument() const;
  /// Zero if the op draws random numbers.
  [[nodiscard]] double flops() const;
  /// A hash of the op and of its arguments, but for the values in tensors.
  [[nodiscard]] std::size_t signature() const;

  /// Either of these replaces the arguments by results.
  void run() { run_(); }
  void answer(Stack results);
  [[nodiscard]] c10::ArrayRef<c10::IValue> results() const;

 private:
  [[nodiscard]] c10::ArrayRef<c10::IValue> arguments() const;
  [[nodiscard]] const c10::IValue& argument(std::string_view name) const;

  const c10::FunctionSchema& schema_;
  Stack& stack_;
  absl::FunctionRef<void()> run_;
};

/// From now on `handler` gets each such op of the process. A second call changes nothing. Needs the
/// Lock.
void intercept_costly_ops(void (*handler)(CostlyOp& op));

}  // namespace twinmem::detail
