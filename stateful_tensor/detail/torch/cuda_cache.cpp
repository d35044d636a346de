#include <string>

#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include <twinmem/stateful_tensor/detail/cuda/cuda_pages.h>
#include <twinmem/stateful_tensor/detail/torch/cuda_cache.h>

namespace twinmem::detail {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::CachingAllocator::AcceleratorAllocatorConfig;

class CudaCache final : public DeviceCache {
 public:
  CudaCache(caching::CUDAAllocator& allocator, c10::DeviceIndex device)
      : allocator_(allocator), device_(device), native_(allocator.name() == "native") {}

  c10::DataPtr allocate(std::int64_t bytes) override { return allocator_.allocate(bytes); }
  void record_stream(const c10::DataPtr& data, c10::Stream stream) override {
    allocator_.recordStream(data, c10::cuda::CUDAStream(stream));
  }
  [[nodiscard]] c10::Device device() const override { return {c10::kCUDA, device_}; }
  [[nodiscard]] Levels levels() const override {
    const auto stats = allocator_.getDeviceStats(device_);
    return {stats.allocated_bytes[0].current, stats.reserved_bytes[0].current,
            stats.num_alloc_retries};
  }
  [[nodiscard]] double memory_fraction() const override {
    return allocator_.getMemoryFraction(device_);
  }
  [[nodiscard]] bool capturing() const override {
    return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
  }

  [[nodiscard]] bool has_pages() const override {
    return native_ && AcceleratorAllocatorConfig::use_expandable_segments();
  }
  [[nodiscard]] std::int64_t page_bytes() const override {
    return static_cast<std::int64_t>(AcceleratorAllocatorConfig::large_segment_size());
  }
  [[nodiscard]] std::int64_t largest_hole_bytes() const override {
    // Starting from zero, it would ask the driver for the card's free memory.
    std::size_t largest = 1;
    allocator_.cacheInfo(device_, &largest);
    return static_cast<std::int64_t>(largest);
  }
  [[nodiscard]] std::vector<Segment> segments() const override {
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device_).stream();
    std::vector<Segment> found;
    for (const auto& info : allocator_.snapshot({0, 0}, false).segments) {
      if (info.device != device_ || info.owner_private_pool_id != c10::MempoolId_t{0, 0}) continue;
      Segment& segment =
          found.emplace_back(Segment{.address = info.address,
                                     .usable = info.is_large && info.stream == stream,
                                     .expandable = info.is_expandable});
      for (const auto& block : info.blocks) {
        const SpanState freed = block.active ? SpanState::Pending : SpanState::Free;
        segment.spans.push_back({static_cast<std::int64_t>(block.size),
                                 block.allocated ? SpanState::Allocated : freed});
      }
    }
    return found;
  }
  [[nodiscard]] std::vector<Page> whole_pages(const void* data, std::int64_t bytes) const override {
    return whole_cuda_pages(data, bytes);
  }
  std::unique_ptr<PageMapping> map(std::span<const Page> pages) override {
    return map_cuda_pages(pages, device_);
  }

 private:
  caching::CUDAAllocator& allocator_;
  c10::DeviceIndex device_;
  bool native_;
};

}  // namespace

std::unique_ptr<DeviceCache> cache_of(caching::CUDAAllocator& allocator, c10::DeviceIndex device) {
  return std::make_unique<CudaCache>(allocator, device);
}

void prefer_expandable_segments() {
  const std::string settings = c10::CachingAllocator::getAllocatorSettings();
  if (settings.find("expandable_segments") != std::string::npos) return;
  if (caching::name() != "native") return;
  c10::CachingAllocator::setAllocatorSettings(settings + (settings.empty() ? "" : ",") +
                                              "expandable_segments:True");
}

}  // namespace twinmem::detail
