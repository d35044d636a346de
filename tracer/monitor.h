#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <twinmem/stateful_tensor/device.h>

namespace twinmem {

/// Measures the peak of allocated device memory between `start` and `finish`, any number of times.
class TWINMEM_API MemoryMonitor {
 public:
  explicit MemoryMonitor(Device device) : device_(std::move(device)) {}
  virtual ~MemoryMonitor() = default;
  MemoryMonitor(const MemoryMonitor&) = delete;
  MemoryMonitor& operator=(const MemoryMonitor&) = delete;

  void start();
  /// Returns the peak in bytes, and keeps it as a sample.
  std::int64_t finish();
  void clear();

  /// When each measurement finished, in seconds since 1970.
  [[nodiscard]] const std::vector<double>& time_stamps() const { return time_stamps_; }
  [[nodiscard]] const std::vector<std::int64_t>& samples() const { return samples_; }
  /// {"version": 1, "time_stamps": [...], "samples": [...]}
  [[nodiscard]] std::string to_json() const;
  void save(const std::filesystem::path& path) const;

 protected:
  /// One running measurement.
  class Probe {
   public:
    virtual ~Probe() = default;
    virtual std::int64_t finish() = 0;
  };
  [[nodiscard]] virtual std::unique_ptr<Probe> make_probe(const Device& device) const = 0;

 private:
  Device device_;
  std::unique_ptr<Probe> probe_;
  std::vector<double> time_stamps_;
  std::vector<std::int64_t> samples_;
};

/// Hears of every allocation, so its peak is exact. It does not wait for the device.
class TWINMEM_API SyncMemoryMonitor final : public MemoryMonitor {
 public:
  using MemoryMonitor::MemoryMonitor;

 private:
  [[nodiscard]] std::unique_ptr<Probe> make_probe(const Device& device) const override;
};

/// Polls from a thread, so it can miss a peak that is shorter than its interval.
class TWINMEM_API SamplingMemoryMonitor final : public MemoryMonitor {
 public:
  explicit SamplingMemoryMonitor(Device device, double interval_seconds = 1e-3);

 private:
  [[nodiscard]] std::unique_ptr<Probe> make_probe(const Device& device) const override;

  std::chrono::duration<double> interval_;
};

}  // namespace twinmem
