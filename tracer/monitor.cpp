#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

#include <nlohmann/json.hpp>

#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/device_state.h>
#include <twinmem/tracer/detail/files.h>
#include <twinmem/tracer/monitor.h>

namespace twinmem {

using detail::fail;

void MemoryMonitor::start() {
  if (probe_) fail<StateError>("the monitor is already running. Call finish() first");
  probe_ = make_probe(device_);
}

std::int64_t MemoryMonitor::finish() {
  if (!probe_) fail<StateError>("the monitor is not running. Call start() first");
  samples_.push_back(std::exchange(probe_, nullptr)->finish());
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  time_stamps_.push_back(std::chrono::duration<double>(now).count());
  return samples_.back();
}

void MemoryMonitor::clear() {
  time_stamps_.clear();
  samples_.clear();
}

std::string MemoryMonitor::to_json() const {
  return nlohmann::json{{"version", 1}, {"time_stamps", time_stamps_}, {"samples", samples_}}
      .dump();
}

void MemoryMonitor::save(const std::filesystem::path& path) const {
  detail::write_file(path, to_json() + "\n");
}

std::unique_ptr<MemoryMonitor::Probe> SyncMemoryMonitor::make_probe(const Device& device) const {
  class Listening final : public Probe {
   public:
    explicit Listening(const Device& device) : watch_(device.state()->backend().gauge()) {
      watch_.restart(device.allocated_bytes());
    }
    std::int64_t finish() override { return watch_.peak_bytes(); }

   private:
    detail::Gauge::Watch watch_;
  };
  return std::make_unique<Listening>(device);
}

SamplingMemoryMonitor::SamplingMemoryMonitor(Device device, double interval_seconds)
    : MemoryMonitor(std::move(device)), interval_(interval_seconds) {
  if (!(interval_seconds > 0) || interval_seconds > 3600) {
    fail<InvalidArgumentError>("the interval must be in (0, 3600] seconds, not ", interval_seconds);
  }
}

std::unique_ptr<MemoryMonitor::Probe> SamplingMemoryMonitor::make_probe(
    const Device& device) const {
  class Polling final : public Probe {
   public:
    Polling(const Device& device, std::chrono::duration<double> interval)
        : peak_bytes_(device.allocated_bytes()),
          thread_([this, device, interval](const std::stop_token& stop) {
            std::mutex mutex;
            std::condition_variable_any never;
            std::unique_lock lock(mutex);
            for (bool last = false; !last;) {
              last = never.wait_for(lock, stop, interval, [&] { return stop.stop_requested(); });
              peak_bytes_ = std::max(peak_bytes_, device.allocated_bytes());
            }
          }) {}

    std::int64_t finish() override {
      thread_.request_stop();
      thread_.join();
      return peak_bytes_;
    }

   private:
    std::int64_t peak_bytes_;
    std::jthread thread_;
  };
  return std::make_unique<Polling>(device, interval_);
}

}  // namespace twinmem
