#include <algorithm>
#include <numeric>

#include <twinmem/runtime/detail/engine/accounts.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {
namespace {

constexpr std::size_t kLapsBeforeCollecting = 256;

void add_to(IterationStats& sum, const IterationStats& part) {
  sum.h2d_bytes += part.h2d_bytes;
  sum.d2h_bytes += part.d2h_bytes;
  sum.move_volume += part.move_volume;
  for (std::size_t kind = 0; kind < kTensorKindCount; ++kind) {
    sum.h2d_bytes_by_kind.at(kind) += part.h2d_bytes_by_kind.at(kind);
    sum.d2h_bytes_by_kind.at(kind) += part.d2h_bytes_by_kind.at(kind);
  }
  sum.evictions += part.evictions;
  sum.kept_bytes += part.kept_bytes;
  sum.disk_read_bytes += part.disk_read_bytes;
  sum.disk_written_bytes += part.disk_written_bytes;
  sum.disk_busy_seconds += part.disk_busy_seconds;
  sum.disk_wait_seconds += part.disk_wait_seconds;
  sum.peak_disk_bytes = std::max(sum.peak_disk_bytes, part.peak_disk_bytes);
  sum.cpu_share = std::max(sum.cpu_share, part.cpu_share);
  sum.peak_activation_bytes = std::max(sum.peak_activation_bytes, part.peak_activation_bytes);
  sum.peak_model_bytes = std::max(sum.peak_model_bytes, part.peak_model_bytes);
  sum.peak_device_bytes = std::max(sum.peak_device_bytes, part.peak_device_bytes);
  sum.peak_host_bytes = std::max(sum.peak_host_bytes, part.peak_host_bytes);
}

}  // namespace

/// One iteration's stalls. Statistics keep it alive, so any thread may read or drop it.
class Accounts::StallTime {
 public:
  explicit StallTime(std::shared_ptr<DeviceState> device)
      : device_(std::move(device)),
        laps_(std::make_unique<Stopwatch>(device_->streams(), Stream::Compute)) {}
  ~StallTime() {
    const Lock lock;
    laps_.reset();
  }
  StallTime(const StallTime&) = delete;
  StallTime& operator=(const StallTime&) = delete;

  [[nodiscard]] Stopwatch* laps() const { return laps_.get(); }

  bool collect(bool wait) {
    const bool all = laps_->collect(wait);
    const auto laps = std::exchange(laps_->lap_seconds(), {});
    seconds_ = std::accumulate(laps.begin(), laps.end(), seconds_);
    return all;
  }

  double seconds() {
    const Lock lock;
    collect(true);
    return seconds_;
  }

 private:
  std::shared_ptr<DeviceState> device_;
  std::unique_ptr<Stopwatch> laps_;
  double seconds_ = 0;
};

Accounts::Accounts(std::shared_ptr<DeviceState> device) : device_(std::move(device)) {
  open_stalls_.push_back(std::make_shared<StallTime>(device_));
}

Stopwatch* Accounts::stalls() const {
  return open_stalls_.back()->laps();
}

void Accounts::count_move(Place to, TensorKind kind, std::int64_t bytes) {
  const bool up = to == Place::Device;
  (up ? current_.h2d_bytes : current_.d2h_bytes) += bytes;
  (up ? current_.h2d_bytes_by_kind : current_.d2h_bytes_by_kind)
      .at(static_cast<std::size_t>(kind)) += bytes;
  current_.move_volume += bytes;
  if (stalls()->pending_laps() >= kLapsBeforeCollecting) open_stalls_.back()->collect(false);
}

void Accounts::note_levels(std::int64_t model_bytes, std::int64_t activation_bytes,
                           std::int64_t host_bytes) {
  current_.peak_activation_bytes = std::max(current_.peak_activation_bytes, activation_bytes);
  current_.peak_model_bytes = std::max(current_.peak_model_bytes, model_bytes);
  current_.peak_host_bytes = std::max(current_.peak_host_bytes, host_bytes);
}

void Accounts::end_iteration(bool steady, std::int64_t peak_device_bytes) {
  current_.steady = steady;
  current_.peak_device_bytes = peak_device_bytes;
  current_.stall_seconds = [stalls = open_stalls_.back()] { return stalls->seconds(); };
  add_to(finished_, current_);
  history_.push_back(std::exchange(current_, {.iteration = ++finished_.iteration}));
  if (history_.size() > kHistoryLength) history_.pop_front();
  open_stalls_.push_back(std::make_shared<StallTime>(device_));
  for (; open_stalls_.size() > 1 && open_stalls_.front()->collect(false);
       open_stalls_.pop_front()) {
    known_stall_seconds_ += open_stalls_.front()->seconds();
  }
}

IterationStats Accounts::totals() const {
  IterationStats sum = finished_;
  add_to(sum, current_);
  sum.stall_seconds = [known = known_stall_seconds_, open = open_stalls_] {
    double seconds = known;
    for (const auto& stalls : open) seconds += stalls->seconds();
    return seconds;
  };
  return sum;
}

}  // namespace twinmem::detail
