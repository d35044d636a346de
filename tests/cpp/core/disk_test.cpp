#include <atomic>
#include <cerrno>
#include <optional>

#include <absl/cleanup/cleanup.h>

#include <twinmem/stateful_tensor/detail/host/arena.h>
#include <twinmem/stateful_tensor/detail/host/disk_file.h>

#include "network.h"
#include "payloads.h"

namespace twinmem::testing {
namespace {

/// Fails the Nth read or the Nth write while it lives, and if `lasting` all later ones too.
class DiskFault {
 public:
  DiskFault(bool writes, int nth, bool lasting) {
    detail::DiskFile::fault = [=, this](bool write) {
      if (write != writes || mended_) return 0;
      const int number = ++count_;
      const bool fails = lasting ? number >= nth : number == nth;
      if (fails) came_ = true;
      return fails ? (write ? ENOSPC : EIO) : 0;
    };
  }
  ~DiskFault() { detail::DiskFile::fault = nullptr; }
  DiskFault(const DiskFault&) = delete;
  DiskFault& operator=(const DiskFault&) = delete;

  void mend() { mended_ = true; }
  [[nodiscard]] bool came() const { return came_; }

 private:
  std::atomic<int> count_{0};
  std::atomic<bool> mended_{false};
  std::atomic<bool> came_{false};
};

ManageOptions on_disk(const Device& device, const Scratch& folder) {
  return {.device = device,
          .model_data_limit = 3 * Network::kMatrixBytes,
          .host_limit = 2 * Network::kMatrixBytes,
          .disk = folder.path};
}

}  // namespace

TEST_CASE("a manager loses nothing to a read or a write that fails") {
  constexpr std::int64_t kBytes = 8192;
  const bool writes = GENERATE(false, true);
  const bool lasting = GENERATE(false, true);
  const Scratch folder;
  int nth = 0;
  int all_failures = 0;
  for (bool came = true; came;) {
    CAPTURE(writes, lasting, nth);
    DiskFault fault(writes, ++nth, lasting);
    StatefulTensorManager manager(
        "emulated", "auto",
        {.model_data_limit = 2 * kBytes, .host_limit = 2 * kBytes, .disk = folder.path});
    const auto tensors = registered_zeros(manager, 7, kBytes);
    std::array<int, 7> values{};
    const auto iterate = [&] {
      int failures = 0;
      for (int i = 0; i < 7; ++i) {
        try {
          use(manager, *tensors[i], i % 3 != 0);
          values.at(i) += i % 3 != 0 ? 1 : 0;
        } catch (const DiskError& error) {
          REQUIRE(contains(error.what(), writes ? "No space left" : "Input/output error"));
          tensors[i]->trans_state(TensorState::Hold);
          ++failures;
        }
      }
      manager.end_iteration();
      return failures;
    };
    all_failures += iterate() + iterate() + iterate();
    fault.mend();
    // A job that has failed unnoticed may still be reported once.
    iterate();
    REQUIRE(iterate() == 0);
    for (int i = 0; i < 7; ++i) REQUIRE(all_equal(tensors[i]->payload(), values.at(i)));
    REQUIRE(manager.totals().peak_host_bytes <= 2 * kBytes);
    came = fault.came();
  }
  CHECK(nth > 6);
  if (lasting) CHECK(all_failures > 0);
}

TEST_CASE("training goes on to the same bits after a read or a write that fails") {
  constexpr int kLayers = 3;
  constexpr int kSteps = 1;
  const bool writes = GENERATE(false, true);
  Network plain(kLayers, c10::kCPU);
  plain.train("emulated", kSteps);
  const Scratch folder;
  int nth = 0;
  for (bool came = true; came;) {
    CAPTURE(writes, nth);
    DiskFault fault(writes, ++nth, true);
    const auto with_retry = [&](const std::function<void()>& call) {
      try {
        call();
      } catch (const std::exception& error) {
        CAPTURE(error.what());
        REQUIRE(contains(error.what(), "the spill file in"));
        fault.mend();
        call();
      }
    };
    const Device device("emulated");
    Network network(kLayers, c10::kCPU);
    std::optional<Runtime> runtime;
    with_retry([&] { runtime.emplace(network.model, on_disk(device, folder)); });
    for (int step = 0; step < kSteps; ++step) {
      with_retry([&] { network.backward(device, &*runtime); });
      with_retry([&] { runtime->step(network); });
    }
    with_retry([&] { runtime->close(); });
    REQUIRE(network.same_as(plain));
    came = fault.came();
  }
  CHECK(nth > 6);
}

TEST_CASE("close leaves on the disk what the RAM cannot take") {
  constexpr int kLayers = 8;
  Network plain(kLayers, c10::kCPU);
  plain.train("emulated", 2);
  const Scratch folder;
  const Device device("emulated");
  Network network(kLayers, c10::kCPU);
  Runtime runtime(network.model, on_disk(device, folder));
  network.backward(device, &runtime);
  runtime.step(network);
  detail::HostArena::crowded_from_bytes = 0;
  const absl::Cleanup reset = [] { detail::HostArena::crowded_from_bytes.reset(); };
  const std::int64_t written_bytes = runtime.totals().disk_written_bytes;
  runtime.close();
  CHECK(runtime.totals().disk_written_bytes > written_bytes);
  network.backward(device, nullptr);
  network.step();
  CHECK(network.same_as(plain));
}

}  // namespace twinmem::testing
