#pragma once

#include <memory>

namespace at {
struct RecordFunction;
}

namespace twinmem::detail {

/// Marks a scope for `torch.profiler` and, in a build with CUDA, for NVTX. With no profiler running
/// it costs a few nanoseconds. `name` must be a literal.
class ProfilerRange {
 public:
  explicit ProfilerRange(const char* name);
  ~ProfilerRange();
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;

 private:
  std::unique_ptr<at::RecordFunction> record_;
};

}  // namespace twinmem::detail
