#pragma once

#include <vector>

#include <twinmem/runtime/detail/engine/transfers.h>

namespace twinmem::detail {

/// Puts small tensors together in packs that move as one, because a small copy runs at a fraction
/// of the link's rate. The members of a pack keep their own storages, since programs that save a
/// model take a shared storage for a tie. Use it between iterations, with the Lock.
class Packer {
 public:
  Packer(Residency& residency, Transfers& transfers, const PlacementLimits& limits)
      : residency_(residency), transfers_(transfers), limits_(limits) {}

  /// Packs small weights and small optimizer state in order of first use, and rewrites the trace to
  /// match.
  void pack_small_tensors();
  /// Makes those packs of a saved trace whose members all exist by now.
  void restore_packs();

 private:
  [[nodiscard]] bool movable(TensorId id) const;
  [[nodiscard]] std::vector<std::vector<TensorId>> choose_members(const Trace& trace) const;
  [[nodiscard]] bool can_restore(const TracedTensor& pack) const;
  TensorId merge(const std::vector<TensorId>& members);

  Residency& residency_;
  Transfers& transfers_;
  PlacementLimits limits_;
};

}  // namespace twinmem::detail
