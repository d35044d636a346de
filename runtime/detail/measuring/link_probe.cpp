#include <algorithm>
#include <chrono>

#include <absl/cleanup/cleanup.h>

#include <twinmem/runtime/detail/measuring/link_probe.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/device_state.h>
#include <twinmem/stateful_tensor/detail/host/cores.h>
#include <twinmem/stateful_tensor/detail/host/memory.h>
#include <twinmem/stateful_tensor/detail/host/pinned.h>

namespace twinmem::detail {
namespace {

constexpr int kRepeats = 4;

template <typename Work>
double rate_of(std::int64_t bytes, Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  return static_cast<double>(bytes) / taken.count();
}

}  // namespace

LinkRates measure_link(const Device& device, std::int64_t bytes) {
  const Lock lock;
  Backend& backend = device.state()->backend();
  Streams& streams = device.state()->streams();
  const DeviceMemory target = backend.allocate(bytes);
  const DeviceMemory source = backend.allocate(bytes);

  HostMapping mapping;
  LinkRates rates;
  rates.pin_bytes_per_second = rate_of(2 * bytes, [&] { mapping = map_host(backend, 2 * bytes); });
  rates.pinned = mapping.pinned;
  char* const host = mapping.data;
  const absl::Cleanup unmap = [&] {
    try {
      streams.synchronize();
      unmap_host(backend, mapping);
    } catch (const Error& error) {
      log(LogLevel::Info, "could not release pinned memory: ", error.what());
    }
  };

  const auto best_rate = [&](bool up, bool down) {
    const auto copy = [&] {
      if (up) streams.copy(Stream::ToDevice, target.data.get(), host, bytes);
      if (down) streams.copy(Stream::ToHost, host + bytes, source.data.get(), bytes);
      streams.synchronize();
    };
    double best = 0;
    for (int i = 0; i < kRepeats; ++i) best = std::max(best, rate_of(bytes, copy));
    return best;
  };
  rates.h2d_bytes_per_second = best_rate(true, false);
  rates.d2h_bytes_per_second = best_rate(false, true);
  rates.both_bytes_per_second = best_rate(true, true);
  return rates;
}

Machine describe_machine() {
  return {physical_host_bytes(), available_host_bytes(), usable_core_count(), cuda_device_count()};
}

}  // namespace twinmem::detail
