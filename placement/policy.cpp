#include <algorithm>

#include <twinmem/placement/policy.h>

namespace twinmem {

std::vector<TensorId> Candidates::take(std::int64_t bytes) const {
  std::vector<TensorId> ids;
  std::optional<TensorId> id;
  while (bytes > 0) {
    id = table_->candidate_after(order_, id);
    if (!id) break;
    ids.push_back(*id);
    bytes -= table_->tensor(*id).bytes;
  }
  return ids;
}

std::int64_t PlacementLimits::room_beside(std::int64_t non_model_bytes) const {
  return std::clamp<std::int64_t>(capacity_bytes - slack_bytes - non_model_bytes, 0,
                                  model_data_bytes);
}

}  // namespace twinmem
