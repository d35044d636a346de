#pragma once

#include <memory>

#include <ATen/core/Tensor.h>
#include <absl/container/inlined_vector.h>

#include <twinmem/runtime/detail/torch/op_call.h>

namespace twinmem::detail {

/// What activations need around one op on managed tensors: the cast weights among its arguments
/// have their values, a write to a weight is told of, and a cast that autocast makes is noted. It
/// lives on the stack of the thread that runs the op. The constructor needs the Lock.
class OpWatch {
 public:
  /// `autocasts` says that autocast is about to convert the op's arguments.
  OpWatch(const OpCall& call, bool autocasts);
  ~OpWatch();
  OpWatch(const OpWatch&) = delete;
  OpWatch& operator=(const OpWatch&) = delete;

  /// Call it after the op has run.
  void finish(const Stack& stack) const;

 private:
  absl::InlinedVector<std::shared_ptr<void>, 2> casts_in_use_;
  /// The weight that this op casts for autocast, if it does.
  at::Tensor cast_weight_;
  bool outer_autocasts_;
};

/// Tells the runtime of `tensor`, if that is a weight, that it is about to be written. Needs the
/// Lock.
void before_writing(const at::Tensor& tensor);

}  // namespace twinmem::detail
