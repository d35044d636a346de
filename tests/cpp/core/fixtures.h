#pragma once

#include <cstdlib>
#include <filesystem>
#include <random>
#include <string>

#include <twinmem/stateful_tensor/detail/device_state.h>
#include <twinmem/stateful_tensor/detail/emulated/backend.h>
#include <twinmem/stateful_tensor/device.h>

#include "testing.h"

namespace twinmem::testing {

inline constexpr std::int64_t kMiB = std::int64_t{1} << 20;

/// The device that TWINMEM_TEST_DEVICE names, or an emulated one. Settings are undone at the end.
class TestDevice : public Device {
 public:
  TestDevice() : Device(chosen()) {}
  ~TestDevice() {
    inject_delays(0);
    set_memory_fraction(1);
  }
  TestDevice(const TestDevice&) = delete;
  TestDevice& operator=(const TestDevice&) = delete;

  void set_capacity(double bytes) const {
    set_memory_fraction(bytes / static_cast<double>(total_bytes()));
  }

 private:
  static std::string chosen() {
    const char* name = std::getenv("TWINMEM_TEST_DEVICE");
    return name != nullptr ? name : "emulated";
  }
};

/// A new folder, which is removed at the end.
struct Scratch {
  std::filesystem::path path = std::filesystem::temp_directory_path() /
                               ("twinmem-test-" + std::to_string(std::random_device()()));
  Scratch() { std::filesystem::create_directories(path); }
  ~Scratch() { std::filesystem::remove_all(path); }
};

inline detail::EmulatedBackend& emulated(const Device& device) {
  return dynamic_cast<detail::EmulatedBackend&>(device.state()->backend());
}

}  // namespace twinmem::testing
