#pragma once

#include <twinmem/stateful_tensor/stateful_tensor.h>

namespace twinmem::detail {

/// The manager of a StatefulTensor, as the tensor sees it. A call that throws changes nothing.
class TensorKeeper {
 public:
  virtual ~TensorKeeper() = default;

  [[nodiscard]] virtual bool on_device(const StatefulTensor& tensor) const = 0;
  /// The payload, safe to use where it is.
  virtual at::Tensor payload(const StatefulTensor& tensor, bool write) = 0;
  virtual void begin_compute(const StatefulTensor& tensor, bool write) = 0;
  virtual void end_compute(const StatefulTensor& tensor) = 0;
  /// Replaces the payload. An undefined one leaves none.
  virtual void replace(StatefulTensor& tensor, const at::Tensor& payload) = 0;
  virtual void move(StatefulTensor& tensor, const Where& where) = 0;
  /// Leaves the tensor without a payload, and returns it as an ordinary tensor.
  virtual at::Tensor take(StatefulTensor& tensor) = 0;

 protected:
  static at::Tensor& stored(StatefulTensor& tensor) { return tensor.payload_; }
  static const at::Tensor& stored(const StatefulTensor& tensor) { return tensor.payload_; }
  static TensorId id_of(const StatefulTensor& tensor) { return tensor.id_; }
  static bool writing(const StatefulTensor& tensor) {
    return tensor.state_ == TensorState::Compute && !tensor.read_only_;
  }
  static TensorKeeper* keeper_of(const StatefulTensor& tensor) { return tensor.keeper_; }
  static void assign(StatefulTensor& tensor, TensorKeeper* keeper, TensorId id) {
    tensor.keeper_ = keeper;
    tensor.id_ = id;
  }
};

}  // namespace twinmem::detail
