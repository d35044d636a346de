#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <tuple>

#include <absl/strings/ascii.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda_runtime_api.h>

#include <twinmem/stateful_tensor/detail/backend.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/cuda/cuda_pages.h>
#include <twinmem/stateful_tensor/detail/cuda/slack.h>
#include <twinmem/stateful_tensor/detail/host/numa.h>
#include <twinmem/stateful_tensor/detail/torch/cuda_allocator.h>
#include <twinmem/stateful_tensor/detail/torch/cuda_cache.h>
#include <twinmem/stateful_tensor/size.h>

namespace twinmem::detail {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::cuda::CUDAGuard;

// Note [Taking turns on the link]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// A GPU's copy engine stays with one stream for as long as that has copies ready. The user's own
// small copies, such as a batch going up or a loss coming down, would wait behind gigabytes of
// twinmem's, and compute would wait with them. So each direction alternates between two CUDA
// streams, of which each waits for the other. At every change the engine serves whoever else waits.
// A change leaves the link idle for a moment, so a turn lasts some milliseconds.
constexpr std::int64_t kTurnBytes = std::int64_t{256} << 20;

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  std::ignore = cudaGetLastError();
  fail<DeviceError>(call, " failed: ", cudaGetErrorString(status));
}

cudaEvent_t as_cuda(Event event) {
  return static_cast<cudaEvent_t>(event);
}

bool pageable(const void* data) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, data), "cudaPointerGetAttributes");
  return attributes.type == cudaMemoryTypeUnregistered;
}

/// TWINMEM_WITHOUT lists features of the driver that twinmem should take to be missing.
bool is_turned_off(const char* feature) {
  const char* listed = std::getenv("TWINMEM_WITHOUT");
  return listed != nullptr && std::strstr(listed, feature) != nullptr;
}

bool register_host(void* data, std::size_t bytes) {
  const unsigned flags = cudaHostRegisterPortable | cudaHostRegisterMapped;
  if (cudaHostRegister(data, bytes, flags) == cudaSuccess) return true;
  std::ignore = cudaGetLastError();
  return false;
}

/// Whether the device addresses registered memory by its host pointer. Under WSL2 it does not.
bool can_register(int device) {
  int supported = 0;
  int same_address = 0;
  check(cudaDeviceGetAttribute(&supported, cudaDevAttrHostRegisterSupported, device),
        "cudaDeviceGetAttribute");
  check(cudaDeviceGetAttribute(&same_address, cudaDevAttrCanUseHostPointerForRegisteredMem, device),
        "cudaDeviceGetAttribute");
  return supported != 0 && same_address != 0 && !is_turned_off("host_register");
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int index)
      : index_(static_cast<c10::DeviceIndex>(index)), room_(attach_cuda_room(index, gauge_)) {
    const CUDAGuard guard(index_);
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
    total_bytes_ = static_cast<std::int64_t>(total);
    registers_ = can_register(index);
    std::array<char, 32> bus_id{};
    check(cudaDeviceGetPCIBusId(bus_id.data(), static_cast<int>(bus_id.size()), index),
          "cudaDeviceGetPCIBusId");
    bus_id_ = absl::AsciiStrToLower(bus_id.data());
    set_near_cores(cores_of_node(node_of_device(bus_id_)));
    if (!is_turned_off("virtual_memory") && can_map_cuda_pages(index_, total)) {
      prefer_expandable_segments();
    } else {
      log(LogLevel::Warning, "the driver cannot map memory page by page, so twinmem leaves ",
          "expandable segments off. More of the GPU's memory will be lost to fragmentation");
    }
    // Ours alone: PyTorch's pool would hand the same streams to other users.
    for (std::size_t i = 1; i < kStreamCount; ++i) {
      check(cudaStreamCreateWithFlags(&streams_.at(i), cudaStreamNonBlocking), "cudaStreamCreate");
    }
    for (Turns& turns : turns_) {
      check(cudaStreamCreateWithFlags(&turns.next, cudaStreamNonBlocking), "cudaStreamCreate");
    }
    streams_[0] = c10::cuda::getCurrentCUDAStream(index_).stream();
    handover_ = create_event(false);
  }

  [[nodiscard]] std::string name() const override { return text("cuda:", int{index_}); }
  [[nodiscard]] c10::Device torch_device() const override { return {c10::kCUDA, index_}; }
  [[nodiscard]] std::string bus_id() const override { return bus_id_; }
  [[nodiscard]] std::int64_t total_bytes() const override { return total_bytes_; }

  [[nodiscard]] std::int64_t cap_bytes() const override {
    const std::int64_t bytes =
        std::llround(caching::getMemoryFraction(index_) * static_cast<double>(total_bytes_));
    // The way through a fraction and back can lose a byte.
    return std::abs(bytes - asked_cap_bytes_) <= 2 ? asked_cap_bytes_ : bytes;
  }

  void set_cap_bytes(std::int64_t bytes) override {
    const CUDAGuard guard(index_);
    caching::setMemoryFraction(static_cast<double>(bytes) / static_cast<double>(total_bytes_),
                               index_);
    asked_cap_bytes_ = bytes;
    // The cap is checked only when the cache grows, so a cache above it would escape it.
    if (caching::getDeviceStats(index_).reserved_bytes[0].current > bytes) caching::emptyCache();
  }

  std::int64_t measure_slack_bytes(bool steady) override {
    const std::int64_t cap = cap_bytes();
    slack_.update(cap, room_.take_strain(), steady, [this] {
      const CUDAGuard guard(index_);
      std::size_t free = 0;
      std::size_t total = 0;
      check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
      return std::max<std::int64_t>(static_cast<std::int64_t>(free) - outside_bytes_, 0) +
             caching::getDeviceStats(index_).reserved_bytes[0].current;
    });
    const std::int64_t usable = slack_.usable_bytes();
    room_.set_limits(total_bytes_, usable, usable - slack_.bytes() / 2);
    return cap - usable + slack_.bytes();
  }

  void leave_room_outside(std::int64_t more_bytes) override {
    outside_bytes_ = std::max(outside_bytes_, more_bytes);
    slack_.distrust_reach();
  }

  [[nodiscard]] std::int64_t allocated_bytes() const override {
    return caching::getDeviceStats(index_).allocated_bytes[0].current;
  }
  [[nodiscard]] bool owns(const c10::DataPtr& data) const override {
    return data.device() == torch_device();
  }
  [[nodiscard]] c10::Allocator* allocator() const override { return caching::get(); }

  DeviceMemory allocate(std::int64_t bytes) override {
    const CUDAGuard guard(index_);
    try {
      return track(caching::get()->allocate(bytes), bytes);
    } catch (const c10::OutOfMemoryError& error) {
      fail<OutOfMemoryError>(error.what_without_backtrace());
    }
  }

  DeviceMemory track(c10::DataPtr data, std::int64_t bytes) override {
    return {std::move(data), bytes, stream(Stream::Compute)};
  }

  c10::DataPtr untrack(DeviceMemory memory) override {
    if (memory.pool != stream(Stream::Compute)) {
      caching::recordStream(memory.data, c10::cuda::getCurrentCUDAStream(index_));
    }
    return std::move(memory.data);
  }

  void release(DeviceMemory memory) override {
    // The allocator reuses a block at once on the stream that allocated it.
    cudaStream_t current = stream(Stream::Compute);
    if (memory.pool != current) hand_over(current, static_cast<cudaStream_t>(memory.pool));
  }

  bool pin(void* data, std::int64_t bytes) override {
    const CUDAGuard guard(index_);
    // A fork would copy pinned pages at once, for every worker of a DataLoader.
    madvise(data, bytes, MADV_DONTFORK);
    const bool pinned = registers_ && register_host(data, bytes);
    pinning_failed_ = pinning_failed_ || !pinned;
    return pinned;
  }

  void* allocate_pinned(std::int64_t bytes) override {
    if (registers_) return nullptr;
    const CUDAGuard guard(index_);
    void* data = nullptr;
    if (cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped) == cudaSuccess) {
      return data;
    }
    std::ignore = cudaGetLastError();
    return nullptr;
  }

  void free_pinned(void* data) override { check(cudaFreeHost(data), "cudaFreeHost"); }
  [[nodiscard]] bool addresses_host() const override { return !pinning_failed_; }

  void unpin(void* data, std::int64_t /*bytes*/) override {
    const CUDAGuard guard(index_);
    check(cudaHostUnregister(data), "cudaHostUnregister");
  }

  Event create_event(bool timed) override {
    const CUDAGuard guard(index_);
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, timed ? cudaEventDefault : cudaEventDisableTiming),
          "cudaEventCreate");
    return event;
  }
  void destroy_event(Event event) noexcept override {
    std::ignore = cudaEventDestroy(as_cuda(event));
  }

  void record(Event event, Stream on) override {
    const CUDAGuard guard(index_);
    check(cudaEventRecord(as_cuda(event), stream(on)), "cudaEventRecord");
  }

  void wait(Stream on, Event event) override {
    const CUDAGuard guard(index_);
    check(cudaStreamWaitEvent(stream(on), as_cuda(event)), "cudaStreamWaitEvent");
  }

  bool done(Event event) override {
    const cudaError_t status = cudaEventQuery(as_cuda(event));
    if (status == cudaErrorNotReady) {
      std::ignore = cudaGetLastError();
      return false;
    }
    check(status, "cudaEventQuery");
    return true;
  }

  [[nodiscard]] std::int64_t synchronizations() const override {
    return Backend::synchronizations() + room_.waits();
  }

  [[nodiscard]] const void* current_stream() const override {
    return c10::cuda::getCurrentCUDAStream(index_).stream();
  }

  [[nodiscard]] bool capturing() const override {
    cudaStreamCaptureStatus status{};
    check(cudaStreamIsCapturing(c10::cuda::getCurrentCUDAStream(index_).stream(), &status),
          "cudaStreamIsCapturing");
    return status != cudaStreamCaptureStatusNone;
  }

  double seconds_between(Event start, Event stop) override {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, as_cuda(start), as_cuda(stop)),
          "cudaEventElapsedTime");
    return milliseconds / 1e3;
  }

  void copy(Stream on, void* to, const void* from, std::int64_t bytes) override {
    const CUDAGuard guard(index_);
    const auto kind = on == Stream::ToDevice ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
    // CUDA may read pageable memory at once, ahead of what the stream still waits for.
    if (pinning_failed_ && on == Stream::ToDevice && pageable(from)) {
      record(handover_, on);
      synchronize(handover_);
    }
    Turns& turns = turns_.at(on == Stream::ToDevice ? 0 : 1);
    for (std::int64_t done = 0; done < bytes; done += kTurnBytes) {
      if (turns.bytes >= kTurnBytes) {
        hand_over(stream(on), turns.next);
        std::swap(streams_.at(static_cast<std::size_t>(on)), turns.next);
        turns.bytes = 0;
      }
      const std::int64_t part = std::min(bytes - done, kTurnBytes);
      check(cudaMemcpyAsync(static_cast<char*>(to) + done, static_cast<const char*>(from) + done,
                            part, kind, stream(on)),
            "cudaMemcpyAsync");
      turns.bytes += part;
    }
  }

  void run(Stream on, std::function<void()> work) override {
    const CUDAGuard guard(index_);
    using Work = std::function<void()>;
    auto owned = std::make_unique<Work>(std::move(work));
    const auto call = [](void* job) { (*std::unique_ptr<Work>(static_cast<Work*>(job)))(); };
    check(cudaLaunchHostFunc(stream(on), call, owned.get()), "cudaLaunchHostFunc");
    std::ignore = owned.release();
  }

  void note_compute_access(const void* /*data*/, std::int64_t /*bytes*/, bool /*write*/) override {
    stream(Stream::Compute);
  }

 private:
  /// The stream of one direction that is resting, and what the other has copied in its turn. See
  /// Note [Taking turns on the link].
  struct Turns {
    cudaStream_t next = nullptr;
    std::int64_t bytes = 0;
  };

  void block_until(Event event) override {
    check(cudaEventSynchronize(as_cuda(event)), "cudaEventSynchronize");
  }

  /// When PyTorch's current stream changes, the new one waits for the old. So uses of model data
  /// form one order, whichever streams the user works on.
  cudaStream_t stream(Stream which) {
    if (which != Stream::Compute) return streams_.at(static_cast<std::size_t>(which));
    cudaStream_t current = c10::cuda::getCurrentCUDAStream(index_).stream();
    if (current != streams_[0]) hand_over(streams_[0], current);
    return streams_[0] = current;
  }

  void hand_over(cudaStream_t from, cudaStream_t to) {
    const CUDAGuard guard(index_);
    check(cudaEventRecord(as_cuda(handover_), from), "cudaEventRecord");
    check(cudaStreamWaitEvent(to, as_cuda(handover_)), "cudaStreamWaitEvent");
  }

  c10::DeviceIndex index_;
  CudaRoom& room_;
  std::int64_t total_bytes_ = 0;
  std::array<cudaStream_t, kStreamCount> streams_{};
  std::array<Turns, 2> turns_{};
  Event handover_ = nullptr;
  std::string bus_id_;
  std::int64_t asked_cap_bytes_ = 0;
  std::int64_t outside_bytes_ = 0;
  Slack slack_;
  bool registers_ = true;
  bool pinning_failed_ = false;
};

}  // namespace

int cuda_device_count() {
  return c10::cuda::device_count();
}

int current_cuda_device() {
  return c10::cuda::current_device();
}

std::unique_ptr<Backend> make_cuda_backend(int index) {
  return std::make_unique<CudaBackend>(index);
}

}  // namespace twinmem::detail
