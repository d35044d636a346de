#include <algorithm>

#include <twinmem/stateful_tensor/detail/host/memory.h>
#include <twinmem/tracer/detail/collector.h>

namespace twinmem::detail {
namespace {

/// Bounds the memory of a loop that never ends its first iteration.
constexpr std::size_t kMostSamples = std::size_t{1} << 20;

}  // namespace

Collector::Collector(std::shared_ptr<DeviceState> device)
    : device_(std::move(device)), watch_(device_->backend().gauge()) {
  resume(0);
}

std::int64_t Collector::pause() {
  const std::int64_t peak = watch_.peak_bytes();
  const std::int64_t non_model = std::max<std::int64_t>(peak - model_bytes_, 0);
  peak_bytes_ = std::max(peak_bytes_, peak);
  if (non_model > period_non_model_bytes_) {
    period_non_model_bytes_ = non_model;
    period_model_bytes_ = model_bytes_;
  }
  return non_model;
}

void Collector::resume(std::int64_t model_bytes) {
  peak_bytes_ = std::max(peak_bytes_, watch_.peak_bytes());
  model_bytes_ = model_bytes;
  watch_.restart(device_->backend().allocated_bytes());
}

void Collector::end_period(std::int64_t host_model_bytes, bool next) {
  if (in_period_ && sampling_ && stats_.overall_list().size() < kMostSamples) {
    stats_.set_capacity(device_->capacity_bytes());
    stats_.append(Place::Device, period_model_bytes_,
                  period_model_bytes_ + period_non_model_bytes_);
    stats_.append(Place::Host, host_model_bytes, resident_host_bytes());
  }
  in_period_ = next;
  period_non_model_bytes_ = -1;
}

void Collector::finish() {
  sampling_ = false;
}

std::int64_t Collector::take_peak_bytes() {
  const std::int64_t peak = std::max(std::exchange(peak_bytes_, 0), watch_.peak_bytes());
  watch_.restart(device_->backend().allocated_bytes());
  return peak;
}

}  // namespace twinmem::detail
