#pragma once

#include <memory>

namespace at {
struct RecordFunction;
}

namespace twinmem::detail {

/// Marks a scope for `torch.profiler` and, in a build with CUDA, for NVTX. With no profiler running
/// it costs a few nanoseconds. `name` must be a literal.
class Range {
 public:
  explicit Range(const char* name);
  ~Range();
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;

 private:
  std::unique_ptr<at::RecordFunction> record_;
};

}  // namespace twinmem::detail
