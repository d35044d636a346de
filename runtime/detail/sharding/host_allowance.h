#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <twinmem/stateful_tensor/detail/host/cores.h>
#include <twinmem/stateful_tensor/device.h>

namespace twinmem::detail {

/// What a rank tells the others of where it runs.
struct TWINMEM_API HostView {
  std::string machine;
  /// The device's PCI address, or empty.
  std::string gpu;
  /// The cores that it may use, and those of them that are near its GPU.
  Cores cores;
  Cores near;
  /// Zero for no quota.
  int quota_cores = 0;
  /// Ranks with the same number are in one cgroup, and so share the quota.
  std::uint64_t cpu_group = 0;
  /// See `available_by_limit`. The arena's reserve is taken off.
  std::map<std::uint64_t, std::int64_t> room_bytes;
  /// RAM that the rank is about to give up.
  std::int64_t freed_bytes = 0;

  static HostView of_this_rank(const Device& device, std::int64_t freed_bytes);
  [[nodiscard]] std::string to_text() const;
  static HostView from_text(const std::string& text);
};

/// A rank's part of a machine on which other ranks run too.
struct TWINMEM_API HostAllowance {
  int ranks_on_host = 1;
  /// No value if the rank is alone there.
  std::optional<std::int64_t> host_limit_bytes;
  int cores = 1;
  /// All ranks on this rank's GPU, itself included.
  std::vector<int> ranks_on_gpu;

  /// Has the CPU update keep to the cores, and PyTorch too for as long as the token lives.
  [[nodiscard]] std::shared_ptr<void> take_cores() const;
};

/// Divides the machine's RAM and cores among its ranks, each of which would otherwise take all for
/// its own. Each limit is divided among the ranks that are under it. `views` has the text of every
/// rank's `HostView`. It warns of ranks that share a GPU.
TWINMEM_API HostAllowance divide_host(const std::vector<std::string>& views, int rank);

}  // namespace twinmem::detail
