#include <algorithm>
#include <bit>
#include <tuple>

#include <absl/cleanup/cleanup.h>
#include <c10/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAFunctions.h>
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/cuda/cuda_pages.h>

namespace twinmem::detail {
namespace {

using c10::cuda::CUDAStream;

/// Found at run time, so that the library also loads on a machine with no driver.
template <typename Function>
Function* find(const char* name) {
  void* found = nullptr;
#if CUDART_VERSION >= 12050
  std::ignore = cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault, nullptr);
#else
  std::ignore = cudaGetDriverEntryPoint(name, &found, cudaEnableDefault, nullptr);
#endif
  if (found == nullptr) {
    std::ignore = cudaGetLastError();
    fail<DeviceError>("the CUDA driver has no ", name);
  }
  return reinterpret_cast<Function*>(found);
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member by that name.
#define TWINMEM_DRIVER_CALL(name) decltype(&::name) name = find<decltype(::name)>(#name)
struct Driver {
  TWINMEM_DRIVER_CALL(cuMemAddressFree);
  TWINMEM_DRIVER_CALL(cuMemAddressReserve);
  TWINMEM_DRIVER_CALL(cuMemCreate);
  TWINMEM_DRIVER_CALL(cuMemGetAccess);
  TWINMEM_DRIVER_CALL(cuMemGetAllocationGranularity);
  TWINMEM_DRIVER_CALL(cuMemMap);
  TWINMEM_DRIVER_CALL(cuMemRelease);
  TWINMEM_DRIVER_CALL(cuMemRetainAllocationHandle);
  TWINMEM_DRIVER_CALL(cuMemSetAccess);
  TWINMEM_DRIVER_CALL(cuMemUnmap);
  TWINMEM_DRIVER_CALL(cuPointerGetAttribute);
};
#undef TWINMEM_DRIVER_CALL

const Driver& driver() {
  static const Driver calls;
  return calls;
}

void check(CUresult status, const char* call) {
  if (status != CUDA_SUCCESS) fail<DeviceError>(call, " failed with code ", int{status});
}

Page page_at(std::uintptr_t address) {
  CUdeviceptr start = 0;
  std::size_t bytes = 0;
  check(driver().cuPointerGetAttribute(&start, CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, address),
        "cuPointerGetAttribute");
  check(driver().cuPointerGetAttribute(&bytes, CU_POINTER_ATTRIBUTE_MAPPING_SIZE, address),
        "cuPointerGetAttribute");
  if (start > address || start + bytes <= address) {
    fail<DeviceError>("the CUDA driver named a page that does not hold the address asked for");
  }
  return {start, bytes};
}

CUresult retain(CUmemGenericAllocationHandle& handle, std::uintptr_t address) {
  return driver().cuMemRetainAllocationHandle(&handle, std::bit_cast<void*>(address));
}

class CudaMapping final : public PageMapping {
 public:
  CudaMapping(std::span<const Page> pages, CUDAStream stream);
  ~CudaMapping() override;
  CudaMapping(const CudaMapping&) = delete;
  CudaMapping& operator=(const CudaMapping&) = delete;

  [[nodiscard]] void* data() const override;
  [[nodiscard]] bool contains(const void* data) const override;
  void copy_access() const override;
  void used_on(c10::Stream stream) override;
  bool idle() override;
  void wait_until_idle() override;
  void reopen() override { ends_.clear(); }

 private:
  void unmap() const noexcept;

  std::uintptr_t first_page_ = 0;
  std::uintptr_t address_ = 0;
  std::size_t bytes_ = 0;
  std::size_t mapped_bytes_ = 0;
  std::vector<CUDAStream> streams_;
  /// One for each stream, recorded at the first call of `idle`.
  std::vector<c10::cuda::CUDAEvent> ends_;
};

CudaMapping::CudaMapping(std::span<const Page> pages, CUDAStream stream)
    : first_page_(pages.front().address), streams_{stream} {
  for (const Page& page : pages) bytes_ += page.bytes;
  CUdeviceptr address = 0;
  check(driver().cuMemAddressReserve(&address, bytes_, 0, 0, 0), "cuMemAddressReserve");
  address_ = address;
  try {
    for (const Page& page : pages) {
      CUmemGenericAllocationHandle handle = 0;
      check(retain(handle, page.address), "cuMemRetainAllocationHandle");
      const CUresult mapped = driver().cuMemMap(address_ + mapped_bytes_, page.bytes, 0, handle, 0);
      std::ignore = driver().cuMemRelease(handle);
      check(mapped, "cuMemMap");
      mapped_bytes_ += page.bytes;
    }
    copy_access();
  } catch (...) {
    unmap();
    throw;
  }
}

CudaMapping::~CudaMapping() {
  unmap();
}

void CudaMapping::unmap() const noexcept {
  if (mapped_bytes_ > 0) std::ignore = driver().cuMemUnmap(address_, mapped_bytes_);
  std::ignore = driver().cuMemAddressFree(address_, bytes_);
}

void* CudaMapping::data() const {
  return std::bit_cast<void*>(address_);
}

bool CudaMapping::contains(const void* data) const {
  return std::bit_cast<std::uintptr_t>(data) - address_ < bytes_;
}

void CudaMapping::copy_access() const {
  std::vector<CUmemAccessDesc> grants;
  for (int device = 0; device < c10::cuda::device_count(); ++device) {
    CUmemAccessDesc grant{};
    grant.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    grant.location.id = device;
    grant.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    unsigned long long flags = 0;
    check(driver().cuMemGetAccess(&flags, &grant.location, first_page_), "cuMemGetAccess");
    if (flags == grant.flags) grants.push_back(grant);
  }
  check(driver().cuMemSetAccess(address_, bytes_, grants.data(), grants.size()), "cuMemSetAccess");
}

void CudaMapping::used_on(c10::Stream stream) {
  const CUDAStream used(stream);
  if (std::find(streams_.begin(), streams_.end(), used) == streams_.end()) streams_.push_back(used);
}

bool CudaMapping::idle() {
  while (ends_.size() < streams_.size()) {
    c10::cuda::CUDAEvent end;
    end.record(streams_[ends_.size()]);
    ends_.push_back(std::move(end));
  }
  return std::all_of(ends_.begin(), ends_.end(), [](const auto& end) { return end.query(); });
}

void CudaMapping::wait_until_idle() {
  if (idle()) return;
  for (const auto& end : ends_) end.synchronize();
}

}  // namespace

bool can_map_cuda_pages(c10::DeviceIndex device, std::size_t card_bytes) try {
  const CUmemLocation location{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};
  const CUmemAllocationProp wanted{.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = location};
  std::size_t page = 0;
  check(driver().cuMemGetAllocationGranularity(&page, &wanted, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
        "cuMemGetAllocationGranularity");
  const std::size_t span = (card_bytes + card_bytes / 8) / page * page;
  CUdeviceptr address = 0;
  check(driver().cuMemAddressReserve(&address, span, 0, 0, 0), "cuMemAddressReserve");
  const absl::Cleanup free_addresses = [&] { driver().cuMemAddressFree(address, span); };
  CUmemGenericAllocationHandle handle = 0;
  const CUresult created = driver().cuMemCreate(&handle, page, &wanted, 0);
  // A card that is full says nothing about its driver.
  if (created == CUDA_ERROR_OUT_OF_MEMORY) return true;
  check(created, "cuMemCreate");
  const absl::Cleanup release = [&] { driver().cuMemRelease(handle); };
  check(driver().cuMemMap(address, page, 0, handle, 0), "cuMemMap");
  const absl::Cleanup unmap = [&] { driver().cuMemUnmap(address, page); };
  const CUmemAccessDesc access{location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check(driver().cuMemSetAccess(address, page, &access, 1), "cuMemSetAccess");
  return true;
} catch (const DeviceError& error) {
  log(LogLevel::Info, error.what());
  return false;
}

std::vector<Page> whole_cuda_pages(const void* data, std::size_t bytes) {
  const auto start = std::bit_cast<std::uintptr_t>(data);
  CUmemGenericAllocationHandle handle = 0;
  if (retain(handle, start) != CUDA_SUCCESS) return {};
  check(driver().cuMemRelease(handle), "cuMemRelease");
  std::vector<Page> pages;
  for (std::uintptr_t at = start; at < start + bytes;) {
    const Page page = page_at(at);
    at = page.address + page.bytes;
    if (page.address >= start && at <= start + bytes) pages.push_back(page);
  }
  return pages;
}

std::unique_ptr<PageMapping> map_cuda_pages(std::span<const Page> pages, c10::DeviceIndex device) {
  return std::make_unique<CudaMapping>(pages, c10::cuda::getCurrentCUDAStream(device));
}

}  // namespace twinmem::detail
