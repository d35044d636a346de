#include <algorithm>

#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/device_state.h>

namespace twinmem::detail {

DeviceState::Cap::Cap(std::shared_ptr<DeviceState> device, std::int64_t bytes)
    : device_(std::move(device)) {
  if (device_->caps_.empty()) device_->base_cap_bytes_ = device_->backend_->cap_bytes();
  entry_ = device_->caps_.insert(bytes);
  device_->apply_caps();
}

DeviceState::Cap::~Cap() {
  if (in_forked_child()) return;
  const Lock lock;
  device_->caps_.erase(entry_);
  try {
    device_->apply_caps();
  } catch (const std::exception& error) {
    log(LogLevel::Warning, "could not restore the allocator's cap: ", error.what());
  }
}

void DeviceState::set_base_cap_bytes(std::int64_t bytes) {
  base_cap_bytes_ = bytes;
  apply_caps();
}

void DeviceState::apply_caps() {
  backend_->set_cap_bytes(caps_.empty() ? base_cap_bytes_
                                        : std::min(base_cap_bytes_, *caps_.begin()));
  refresh();
}

void DeviceState::refresh(bool steady) {
  Lock::check_held();
  capacity_bytes_ = backend_->cap_bytes();
  slack_bytes_ = backend_->measure_slack_bytes(steady);
}

}  // namespace twinmem::detail
