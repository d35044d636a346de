#include <cmath>
#include <map>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>

#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/device_state.h>
#include <twinmem/stateful_tensor/detail/emulated/backend.h>
#include <twinmem/stateful_tensor/detail/host/memory.h>
#include <twinmem/stateful_tensor/device.h>

namespace twinmem {
namespace {

using detail::DeviceState;
using detail::fail;
using detail::Lock;

std::shared_ptr<DeviceState> open_emulated(const EmulatedOptions& options) {
  const std::int64_t ram = detail::physical_host_bytes();
  const double rate = options.bytes_per_second.value_or(HUGE_VAL);
  if (!(rate > 0)) fail<InvalidArgumentError>("bytes_per_second must be above zero, not ", rate);
  return std::make_shared<DeviceState>(std::make_unique<detail::EmulatedBackend>(
      options.capacity ? options.capacity->bytes_of(ram) : ram, rate));
}

std::shared_ptr<DeviceState> open_cuda(const std::string& name) {
  int index = 0;
  const bool numbered =
      absl::StartsWith(name, "cuda:") && absl::SimpleAtoi(name.substr(5), &index) && index >= 0;
  if (name != "cuda" && !numbered) {
    fail<InvalidArgumentError>("there is no device named \"", name,
                               "\". Use \"cuda\", \"cuda:N\", \"emulated\" or \"auto\"");
  }
  const int count = detail::cuda_device_count();
  if (index >= count) {
    fail<DeviceError>("cannot open \"", name, "\": this build of twinmem finds ", count,
                      " CUDA devices. Use \"emulated\" to run without a GPU");
  }
  if (!numbered) index = detail::current_cuda_device();
  // Never destroyed: CUDA may be gone by the time static objects are.
  static auto* const devices = new std::map<int, std::shared_ptr<DeviceState>>;
  auto& device = (*devices)[index];
  if (!device) device = std::make_shared<DeviceState>(detail::make_cuda_backend(index));
  return device;
}

}  // namespace

Device::Device(const std::string& name, const EmulatedOptions& options) {
  const Lock lock;
  if (name == "emulated") {
    state_ = open_emulated(options);
  } else if (options.capacity || options.bytes_per_second) {
    fail<InvalidArgumentError>("capacity and bytes_per_second are for the emulated device, not \"",
                               name, "\". Cap a GPU with set_memory_fraction or memory_limit");
  } else if (name == "auto" && detail::cuda_device_count() == 0) {
    detail::log(detail::LogLevel::Warning,
                "no GPU was found, so the emulated device is used. It computes on the CPU");
    state_ = open_emulated(options);
  } else {
    state_ = open_cuda(name == "auto" ? "cuda" : name);
  }
  state_->refresh();
}

std::string Device::name() const {
  return state_->backend().name();
}

c10::Device Device::torch_device() const {
  return state_->backend().torch_device();
}

std::int64_t Device::total_bytes() const {
  return state_->backend().total_bytes();
}

std::int64_t Device::capacity() const {
  const Lock lock;
  return state_->backend().cap_bytes();
}

std::int64_t Device::allocated_bytes() const {
  return state_->backend().allocated_bytes();
}

double Device::memory_fraction() const {
  return static_cast<double>(capacity()) / static_cast<double>(total_bytes());
}

void Device::set_memory_fraction(double fraction) const {
  if (!(fraction > 0) || fraction > 1) {
    fail<InvalidArgumentError>("the memory fraction must be in (0, 1], not ", fraction,
                               ". It stays ", memory_fraction());
  }
  const Lock lock;
  state_->set_base_cap_bytes(Size(fraction).bytes_of(total_bytes()));
}

std::shared_ptr<void> Device::scope() const {
  return state_->backend().enter();
}

void Device::synchronize() const {
  const Lock lock;
  state_->streams().synchronize();
}

void Device::inject_delays(double most_seconds, std::uint64_t seed) const {
  if (!(most_seconds >= 0) || most_seconds > 10) {
    fail<InvalidArgumentError>("a delay must be from 0 to 10 seconds, not ", most_seconds);
  }
  const Lock lock;
  state_->streams().inject_delays(most_seconds, seed);
}

}  // namespace twinmem
