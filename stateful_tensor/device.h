#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include <c10/core/Device.h>

#include <twinmem/stateful_tensor/size.h>

namespace twinmem {

namespace detail {
class DeviceState;
}

struct EmulatedOptions {
  /// The device's whole memory. By default, as much as the machine has RAM.
  std::optional<Size> capacity;
  /// The rate of copies in each direction. By default they run as fast as memory.
  std::optional<double> bytes_per_second;
};

/// A handle to a GPU or to an emulated device. Copies refer to the same device.
class TWINMEM_API Device {
 public:
  /// `name` is "cuda", "cuda:1", "emulated" or "auto", which is CUDA if there is a GPU. Each
  /// emulated device is a new one.
  Device(const std::string& name, const EmulatedOptions& options = {});
  Device(const char* name, const EmulatedOptions& options = {})
      : Device(std::string(name), options) {}
  explicit Device(std::shared_ptr<detail::DeviceState> state) : state_(std::move(state)) {}

  /// "cuda:0" or "emulated".
  [[nodiscard]] std::string name() const;
  /// Where its tensors are. For the emulated device that is the CPU.
  [[nodiscard]] c10::Device torch_device() const;

  [[nodiscard]] std::int64_t total_bytes() const;
  /// The bytes that the process may use: the total times the fraction, or a runtime's lower limit.
  [[nodiscard]] std::int64_t capacity() const;
  [[nodiscard]] std::int64_t allocated_bytes() const;
  [[nodiscard]] double memory_fraction() const;
  /// Caps PyTorch's allocator at `fraction`, in (0, 1], of the total.
  void set_memory_fraction(double fraction) const;

  /// While the token lives, CPU tensors made on this thread are memory of the emulated device. On a
  /// GPU it does nothing.
  [[nodiscard]] std::shared_ptr<void> scope() const;
  /// Waits for all copies and for the current stream.
  void synchronize() const;
  /// Pauses each stream at random, for up to `most_seconds`, to bring races out. Zero turns it off.
  void inject_delays(double most_seconds, std::uint64_t seed = 0) const;

  bool operator==(const Device&) const = default;
  [[nodiscard]] const std::shared_ptr<detail::DeviceState>& state() const { return state_; }

 private:
  std::shared_ptr<detail::DeviceState> state_;
};

}  // namespace twinmem
