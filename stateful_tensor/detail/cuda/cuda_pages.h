#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace twinmem::detail {

/// A piece of the GPU's physical memory that the driver maps as a whole, and where it is mapped.
struct Page {
  std::uintptr_t address = 0;
  std::size_t bytes = 0;
};

/// The pages that lie wholly inside a range. Memory from cudaMalloc has none.
std::vector<Page> whole_pages(const void* data, std::size_t bytes);

/// Maps pages a second time, side by side. It keeps them alive, and must outlive all work on it.
/// CUDA allows mapping and unmapping to wait for the GPU, but in driver 580 they do not.
class PageView {
 public:
  /// Throws DeviceError.
  explicit PageView(std::span<const Page> pages);
  ~PageView();
  PageView(const PageView&) = delete;
  PageView& operator=(const PageView&) = delete;

  [[nodiscard]] void* data() const;
  [[nodiscard]] bool contains(const void* data) const;
  /// Opens the view to every GPU that may use the pages at their own addresses.
  void copy_access() const;

 private:
  void unmap() const noexcept;

  std::uintptr_t first_page_ = 0;
  std::uintptr_t address_ = 0;
  std::size_t bytes_ = 0;
  std::size_t mapped_bytes_ = 0;
};

}  // namespace twinmem::detail
