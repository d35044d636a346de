// The manager's own time for each use, on a device whose copies and events cost nothing.
#include <algorithm>
#include <array>
#include <cstdio>
#include <ctime>
#include <vector>

#include <ATen/ops/zeros.h>
#include <c10/core/CPUAllocator.h>

#include <twinmem/runtime/stateful_tensor_manager.h>
#include <twinmem/stateful_tensor/detail/device_state.h>

namespace {

using namespace twinmem;
using twinmem::detail::DeviceMemory;
using twinmem::detail::Event;
using twinmem::detail::Stream;

constexpr std::int64_t kTensorBytes = 512;

class IdleBackend final : public twinmem::detail::Backend {
 public:
  [[nodiscard]] std::string name() const override { return "idle"; }
  [[nodiscard]] c10::Device torch_device() const override { return c10::kCPU; }
  [[nodiscard]] std::int64_t total_bytes() const override { return std::int64_t{1} << 40; }
  [[nodiscard]] std::int64_t cap_bytes() const override { return total_bytes(); }
  void set_cap_bytes(std::int64_t /*bytes*/) override {}
  [[nodiscard]] std::int64_t allocated_bytes() const override { return allocated_bytes_; }
  [[nodiscard]] bool owns(const c10::DataPtr& data) const override {
    return data.get() == memory_.data();
  }
  [[nodiscard]] c10::Allocator* allocator() const override { return c10::GetCPUAllocator(); }
  DeviceMemory allocate(std::int64_t bytes) override {
    allocated_bytes_ += bytes;
    return {{memory_.data(), this, [](void*) {}, c10::kCPU}, bytes};
  }
  DeviceMemory track(c10::DataPtr data, std::int64_t bytes) override {
    return {std::move(data), bytes};
  }
  void release(DeviceMemory memory) override { allocated_bytes_ -= memory.bytes; }
  bool pin(void* /*data*/, std::int64_t /*bytes*/) override { return true; }
  void unpin(void* /*data*/, std::int64_t /*bytes*/) override {}
  Event create_event(bool /*timed*/) override { return this; }
  void destroy_event(Event /*event*/) noexcept override {}
  void record(Event /*event*/, Stream /*stream*/) override {}
  void wait(Stream /*stream*/, Event /*event*/) override {}
  bool done(Event /*event*/) override { return true; }
  double seconds_between(Event /*start*/, Event /*stop*/) override { return 1e-6; }
  void copy(Stream /*stream*/, void* /*to*/, const void* /*from*/,
            std::int64_t /*bytes*/) override {}
  void run(Stream /*stream*/, std::function<void()> /*work*/) override {}

 private:
  void block_until(Event /*event*/) override {}

  std::array<char, kTensorBytes> memory_{};
  std::int64_t allocated_bytes_ = 0;
};

/// An iteration reads the tensors in order, then writes them in reverse. Returns the median.
double microseconds_per_use(int count, double resident_share) {
  const Device device(
      std::make_shared<twinmem::detail::DeviceState>(std::make_unique<IdleBackend>()));
  StatefulTensorManager manager(device, "auto",
                                {.model_data_limit = resident_share * count * kTensorBytes});
  std::vector<std::shared_ptr<StatefulTensor>> tensors;
  for (int i = 0; i < count; ++i) {
    tensors.push_back(std::make_shared<StatefulTensor>(at::zeros({kTensorBytes}, at::kByte)));
    manager.register_tensor(tensors.back());
  }
  const auto iterate = [&] {
    for (int use = 0; use < 2 * count; ++use) {
      StatefulTensor& tensor = *tensors[use < count ? use : 2 * count - 1 - use];
      tensor.trans_state(TensorState::Compute, use < count);
      manager.adjust_layout();
      tensor.trans_state(TensorState::Hold);
    }
    manager.end_iteration();
  };
  for (int i = 0; i < 5; ++i) iterate();
  const int iterations = std::max(1, 100'000 / count);
  std::array<double, 7> laps{};
  for (double& lap : laps) {
    const std::clock_t start = std::clock();
    for (int i = 0; i < iterations; ++i) iterate();
    lap = 1e6 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC /
          (2.0 * count * iterations);
  }
  std::sort(laps.begin(), laps.end());
  return laps[laps.size() / 2];
}

}  // namespace

int main() {
  for (const double share : {1.0, 0.5}) {
    const double few = microseconds_per_use(1'000, share);
    const double many = microseconds_per_use(100'000, share);
    std::printf(R"({"benchmark": "manager", "resident_share": %g, "microseconds_at_1000": %.3f, )"
                R"("microseconds_at_100000": %.3f, "ratio": %.2f})"
                "\n",
                share, few, many, many / few);
  }
}
