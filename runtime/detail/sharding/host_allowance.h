#pragma once

#include <cstdint>

#include <twinmem/runtime/detail/sharding/rank_group.h>

namespace twinmem::detail {

/// A rank's part of a machine on which other ranks run too.
struct HostAllowance {
  int ranks_on_host = 1;
  std::int64_t host_limit_bytes = 0;
  /// How many ranks run on the cores that this one may use, itself included.
  int ranks_on_cores = 1;
};

/// Divides the machine's RAM and cores among its ranks, each of which would otherwise take all for
/// its own. `freed_bytes` is RAM that this rank is about to give up. It is a collective.
HostAllowance divide_host(RankGroup& group, std::int64_t freed_bytes);

}  // namespace twinmem::detail
