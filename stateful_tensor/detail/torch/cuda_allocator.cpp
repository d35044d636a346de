// This file follows the CUDAAllocator interface, which changes with the PyTorch version.
#include <array>
#include <limits>

#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <torch/version.h>

#include <twinmem/stateful_tensor/detail/torch/cuda_allocator.h>
#include <twinmem/stateful_tensor/detail/torch/cuda_cache.h>

namespace twinmem::detail {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;

class GaugedAllocator final : public caching::CUDAAllocator {
 public:
  static GaugedAllocator& get() {
    static auto* const instance = new GaugedAllocator;
    return *instance;
  }

  /// A room is never freed, since what it has handed out may live until the process ends.
  CudaRoom& attach(int device, std::shared_ptr<Gauge> gauge) {
    return *(rooms_.at(device) = new CudaRoom(cache_of(*inner_, static_cast<DeviceIndex>(device)),
                                              std::move(gauge)));
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    CudaRoom* room = room_of(c10::cuda::current_device());
    return room != nullptr ? room->allocate(static_cast<std::int64_t>(bytes))
                           : inner_->allocate(bytes);
  }
  void* raw_alloc(std::size_t bytes) override {
    return raw(bytes, [&] { return inner_->raw_alloc(bytes); });
  }
  void* raw_alloc_with_stream(std::size_t bytes, cudaStream_t stream) override {
    return raw(bytes, [&] { return inner_->raw_alloc_with_stream(bytes, stream); });
  }

  // These must know of stitched allocations.
  void emptyCache(MempoolId_t pool) override {
    for (CudaRoom* room : rooms_) {
      if (room != nullptr) room->let_go_of_pages();
    }
    inner_->emptyCache(pool);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    auto stats = inner_->getDeviceStats(device);
    if (CudaRoom* room = room_of(device)) {
      stats.allocated_bytes[0].current -= room->stitcher().excess_bytes();
    }
    return stats;
  }
  using CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    if (!Stitcher::record_stream(data, stream.unwrap())) inner_->recordStream(data, stream);
  }
  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool,
                           std::function<bool(cudaStream_t)> filter) override {
    inner_->beginAllocateToPool(device, pool, std::move(filter));
    if (CudaRoom* room = room_of(device)) room->pool_opened();
  }
  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    inner_->endAllocateToPool(device, pool);
    if (CudaRoom* room = room_of(device)) room->pool_closed();
  }
  caching::ShareableHandle shareIpcHandle(void* data) override {
    for (CudaRoom* room : rooms_) {
      TORCH_CHECK(room == nullptr || !room->stitcher().contains(data),
                  "twinmem put this tensor's memory together from scattered pages, so another "
                  "process cannot open it. Send a copy on the CPU, or set "
                  "PYTORCH_ALLOC_CONF=expandable_segments:False");
    }
    return inner_->shareIpcHandle(data);
  }
  void enablePeerAccess(DeviceIndex device, DeviceIndex peer) override {
    inner_->enablePeerAccess(device, peer);
    if (CudaRoom* room = room_of(peer)) room->stitcher().copy_access();
  }

  // The rest only forwards.
  bool is_simple_data_ptr(const c10::DataPtr& data) const override {
    return inner_->is_simple_data_ptr(data);
  }
  c10::DeleterFnPtr raw_deleter() const override { return inner_->raw_deleter(); }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    inner_->copy_data(to, from, bytes);
  }
  bool initialized() override { return inner_->initialized(); }
  void resetAccumulatedStats(DeviceIndex device) override { inner_->resetAccumulatedStats(device); }
  void resetPeakStats(DeviceIndex device) override { inner_->resetPeakStats(device); }
  std::pair<std::size_t, std::size_t> getMemoryInfo(DeviceIndex device) override {
    return inner_->getMemoryInfo(device);
  }
  void raw_delete(void* data) override { inner_->raw_delete(data); }
  void init(int device_count) override { inner_->init(device_count); }
  double getMemoryFraction(DeviceIndex device) override {
    return inner_->getMemoryFraction(device);
  }
  void setMemoryFraction(double fraction, DeviceIndex device) override {
    inner_->setMemoryFraction(fraction, device);
  }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    return inner_->getExpandableSegmentSizes(device);
  }
  void enable(bool value) override { inner_->enable(value); }
  bool isEnabled() const override { return inner_->isEnabled(); }
  void cacheInfo(DeviceIndex device, std::size_t* largest) override {
    inner_->cacheInfo(device, largest);
  }
  void* getBaseAllocation(void* data, std::size_t* bytes) override {
    return inner_->getBaseAllocation(data, bytes);
  }
  caching::SnapshotInfo snapshot(MempoolId_t pool, bool with_traces) override {
    return inner_->snapshot(pool, with_traces);
  }
  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    inner_->releasePool(device, pool);
  }
  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
    return inner_->getPoolUseCount(device, pool);
  }
  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> allocator) override {
    inner_->createOrIncrefPool(device, pool, std::move(allocator));
  }
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool use) override {
    inner_->setUseOnOOM(device, pool, use);
  }
  void setNoSplit(DeviceIndex device, MempoolId_t pool) override {
    inner_->setNoSplit(device, pool);
  }
  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override {
    return inner_->checkPoolLiveAllocations(device, pool, expected);
  }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return inner_->getIpcDevPtr(std::move(handle));
  }
  bool isHistoryEnabled() override { return inner_->isHistoryEnabled(); }
  void recordHistory(bool enabled, caching::CreateContextFn recorder, std::size_t most_entries,
                     caching::RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override {
    inner_->recordHistory(enabled, recorder, most_entries, when, clear, skipped);
  }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& notes) override {
    inner_->recordAnnotation(notes);
  }
  void pushCompileContext(std::string& context) override { inner_->pushCompileContext(context); }
  void popCompileContext() override { inner_->popCompileContext(); }
  void setUserMetadata(const std::string& metadata) override { inner_->setUserMetadata(metadata); }
  std::string getUserMetadata() override { return inner_->getUserMetadata(); }
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    inner_->attachOutOfMemoryObserver(std::move(observer));
  }
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    inner_->attachAllocatorTraceTracker(std::move(tracker));
  }
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device,
                          std::size_t bytes, cudaStream_t stream, bool peer_enabled) override {
    return inner_->memcpyAsync(to, to_device, from, from_device, bytes, stream, peer_enabled);
  }
  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device,
                                                              MempoolId_t pool) override {
    return inner_->getCheckpointState(device, pool);
  }
  caching::CheckpointDelta setCheckpointPoolState(
      DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override {
    return inner_->setCheckpointPoolState(device, std::move(state));
  }
  std::string name() override { return inner_->name(); }
#if TORCH_VERSION_MINOR >= 12
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* data) override {
    return inner_->getContextForPointer(data);
  }
  void attachOomRejectionObserver(caching::OomRejectionObserver observer) override {
    inner_->attachOomRejectionObserver(std::move(observer));
  }
#endif
#if TORCH_VERSION_MINOR >= 13
  c10::DataPtr allocateWithAddress(std::size_t bytes, void* address) override {
    return inner_->allocateWithAddress(bytes, address);
  }
  void markCaptureBegin(DeviceIndex device) override { inner_->markCaptureBegin(device); }
  void markCaptureEnd(DeviceIndex device) override { inner_->markCaptureEnd(device); }
#endif
#if TORCH_VERSION_MINOR >= 14
  bool supportsUserMetadata() override { return inner_->supportsUserMetadata(); }
  void annotateMemory(const void* data, const std::string& metadata) override {
    inner_->annotateMemory(data, metadata);
  }
#endif
#if TORCH_VERSION_MINOR >= 16
  bool isCaptureContext(DeviceIndex device) override { return inner_->isCaptureContext(device); }
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(const void* data) const override {
    return inner_->allocation_stream_info(data);
  }
  void restoreExpandableSegment(
      DeviceIndex device, cudaStream_t stream, MempoolId_t pool, bool small, std::size_t address,
      std::size_t reserved_bytes, std::size_t segment_bytes,
      caching::Expandable_Segments_Handle_Type handle_type,
      const std::vector<std::pair<std::size_t, std::size_t>>& mapped) override {
    inner_->restoreExpandableSegment(device, stream, pool, small, address, reserved_bytes,
                                     segment_bytes, handle_type, mapped);
  }
#endif

 private:
  GaugedAllocator() {
    at::globalContext().lazyInitDevice(c10::kCUDA);
    inner_ = caching::allocator.load();
    caching::allocator.store(this);
    c10::SetAllocator(c10::kCUDA, this);
  }

  [[nodiscard]] CudaRoom* room_of(DeviceIndex device) const {
    return device < 0 ? nullptr : rooms_.at(device).load();
  }

  template <typename Allocate>
  void* raw(std::size_t bytes, Allocate allocate) {
    CudaRoom* room = room_of(c10::cuda::current_device());
    if (room == nullptr) return allocate();
    void* data = nullptr;
    room->with_room(static_cast<std::int64_t>(bytes), [&] { data = allocate(); });
    return data;
  }

  CUDAAllocator* inner_ = nullptr;
  std::array<std::atomic<CudaRoom*>, std::numeric_limits<DeviceIndex>::max() + 1> rooms_{};
};

}  // namespace

CudaRoom& attach_cuda_room(int device, std::shared_ptr<Gauge> gauge) {
  return GaugedAllocator::get().attach(device, std::move(gauge));
}

}  // namespace twinmem::detail
