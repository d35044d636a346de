#pragma once

#include <memory>
#include <utility>
#include <vector>

#include <absl/container/inlined_vector.h>

#include <twinmem/runtime/detail/engine/engine.h>

namespace twinmem::detail {

/// Keeps managed tensors on the device until it is released or destroyed, which any thread may do.
/// The tensors may belong to different engines. The other calls need the Lock.
class Pins {
 public:
  Pins() = default;
  ~Pins() { release(); }
  Pins(Pins&& other) noexcept
      : by_engine_(std::exchange(other.by_engine_, {})), kept_(std::move(other.kept_)) {}
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;

  /// Passes over a tensor that is not managed.
  void add(const at::Tensor& tensor, Access access);
  /// Keeps `token` until this object is destroyed, which may be later than `release`.
  void keep(std::shared_ptr<void> token) { kept_.push_back(std::move(token)); }
  [[nodiscard]] bool empty() const { return by_engine_.empty(); }
  [[nodiscard]] bool fit() const;
  /// Brings all that was added to the device.
  void acquire();
  void release() noexcept;
  /// Whether the device can read these tensors from the host.
  [[nodiscard]] bool can_run_in_place() const;
  /// In place of `acquire`: runs `work`, which reads the tensors wherever they are. No other thread
  /// moves them meanwhile. It takes the Lock itself, and does not hold it during `work`.
  void run_in_place(absl::FunctionRef<void()> work);

 private:
  struct EnginePins {
    std::shared_ptr<Engine> engine;
    absl::InlinedVector<Request, 4> requests;
    bool held = false;
  };

  void keep_still(std::size_t first_engine, absl::FunctionRef<void()> work);

  absl::InlinedVector<EnginePins, 1> by_engine_;
  std::vector<std::shared_ptr<void>> kept_;
};

}  // namespace twinmem::detail
