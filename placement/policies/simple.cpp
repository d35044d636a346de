#include <twinmem/placement/policies.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/size.h>

namespace twinmem::policies {

std::int64_t Cpu::budget_bytes(const PlacementContext& /*context*/) {
  return 0;
}

std::vector<TensorId> Cpu::evict(const EvictionRequest& request) {
  return request.candidates.take(request.needed_bytes);
}

std::int64_t Cuda::budget_bytes(const PlacementContext& /*context*/) {
  return kNever;
}

std::vector<TensorId> Cuda::evict(const EvictionRequest& request) {
  detail::fail<OutOfMemoryError>(
      "the policy \"cuda\" evicts nothing, but ", format_bytes(request.needed_bytes),
      " must leave the device: it holds ", format_bytes(request.model_bytes), " of model data and ",
      format_bytes(request.demand_bytes), " more are needed. Raise the limit or use \"auto\"");
}

std::vector<TensorId> Lru::evict(const EvictionRequest& request) {
  return request.candidates.by(Order::LeastRecentlyUsed).take(request.needed_bytes);
}

}  // namespace twinmem::policies
