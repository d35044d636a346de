#pragma once

#include <cstdint>
#include <memory>
#include <set>

#include <twinmem/stateful_tensor/detail/backend.h>
#include <twinmem/stateful_tensor/detail/streams.h>

namespace twinmem::detail {

/// What all handles to one device share: its backend, its streams and the allocator's cap. Calls
/// need the Lock.
class DeviceState {
 public:
  /// Lowers the allocator's cap while it lives. With several, the lowest holds.
  class Cap {
   public:
    Cap(std::shared_ptr<DeviceState> device, std::int64_t bytes);
    ~Cap();
    Cap(const Cap&) = delete;
    Cap& operator=(const Cap&) = delete;

   private:
    std::shared_ptr<DeviceState> device_;
    std::multiset<std::int64_t>::iterator entry_;
  };

  explicit DeviceState(std::unique_ptr<Backend> backend)
      : backend_(std::move(backend)), streams_(*backend_) {}

  [[nodiscard]] Backend& backend() const { return *backend_; }
  [[nodiscard]] Streams& streams() { return streams_; }

  /// Sets the cap that holds where no `Cap` is lower.
  void set_base_cap_bytes(std::int64_t bytes);
  /// Reads the cap and the slack from the backend, since PyTorch's own calls can change them.
  void refresh(bool steady = false);
  [[nodiscard]] std::int64_t capacity_bytes() const { return capacity_bytes_; }
  [[nodiscard]] std::int64_t slack_bytes() const { return slack_bytes_; }

 private:
  void apply_caps();

  std::unique_ptr<Backend> backend_;
  Streams streams_;
  std::multiset<std::int64_t> caps_;
  std::int64_t base_cap_bytes_ = 0;
  std::int64_t capacity_bytes_ = 0;
  std::int64_t slack_bytes_ = 0;
};

}  // namespace twinmem::detail
