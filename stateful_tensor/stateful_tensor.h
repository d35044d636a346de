#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <ATen/core/Tensor.h>

#include <twinmem/stateful_tensor/device.h>
#include <twinmem/stateful_tensor/errors.h>
#include <twinmem/stateful_tensor/tensor_state.h>

namespace twinmem {

namespace detail {
class TensorKeeper;
}

/// The target of a move. `Place::Device` is the device of the tensor's manager, or without one the
/// current GPU.
struct Where {
  Where(Place place) : place(place) {}
  Where(Device device) : place(Place::Device), device(std::move(device)) {}

  Place place;
  std::optional<Device> device;
};

/// A payload and its state. Once it is registered with a manager, the manager may move the payload
/// between host and device whenever the state is one of the `Hold` states.
class TWINMEM_API StatefulTensor {
 public:
  /// Adopts `payload` as `payload_reset` does. With none, the tensor is `Free`.
  explicit StatefulTensor(const at::Tensor& payload = {}, std::string name = "",
                          std::optional<TensorState> state = std::nullopt,
                          TensorKind kind = TensorKind::Other);
  StatefulTensor(const StatefulTensor&) = delete;
  StatefulTensor& operator=(const StatefulTensor&) = delete;
  ~StatefulTensor() = default;

  /// The values, where they are now; undefined while `Free`. Ask again after a move.
  [[nodiscard]] at::Tensor payload() const;
  [[nodiscard]] TensorState state() const;
  [[nodiscard]] bool on_device() const;
  /// The bytes of the payload's own elements, also if it is a view of more.
  [[nodiscard]] std::int64_t bytes() const;
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] TensorKind kind() const { return kind_; }

  /// Going to `Free` drops the payload, and leaving `Free` is a StateError. Going to `Compute` is a
  /// use, and counts as a write unless `read_only` promises that the host copy stays valid.
  void trans_state(TensorState state, bool read_only = false);
  /// Copies values of the same shape into the present buffer, converting the dtype.
  void payload_copy(const at::Tensor& values);
  /// Adopts `payload` with no copy, unless it has gaps or overlaps. `Free` becomes `Hold`.
  void payload_reset(const at::Tensor& payload);
  /// Takes the buffer of `other`, which becomes `Free`. This tensor must be `Free`, and becomes
  /// `Hold`.
  void payload_relay(StatefulTensor& other);
  void set_null();
  /// Moves the payload. The state stays.
  void move_to(const Where& where);

 private:
  friend detail::TensorKeeper;
  void need_payload(const char* operation) const;

  at::Tensor payload_;
  std::string name_;
  TensorKind kind_;
  TensorState state_ = TensorState::Free;
  bool read_only_ = false;
  detail::TensorKeeper* keeper_ = nullptr;
  TensorId id_ = -1;
};

}  // namespace twinmem
