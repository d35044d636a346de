// Gemini's two policies that budget by bytes. They choose their victims alike.
#include <algorithm>

#include <twinmem/placement/policies.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem::policies {
namespace {

std::vector<TensorId> furthest_in_iteration(const EvictionRequest& request) {
  const Order order = request.warmup ? Order::Registration : Order::FurthestInIteration;
  return request.candidates.by(order).take(request.needed_bytes);
}

std::int64_t whole_bytes(double bytes) {
  return bytes < static_cast<double>(kNever) ? static_cast<std::int64_t>(bytes) : kNever;
}

}  // namespace

Gemini::Gemini(const GeminiOptions& options) : options_(options) {
  if (!(options.warmup_non_model_ratio >= 0) || options.warmup_non_model_ratio > 1) {
    detail::fail<InvalidArgumentError>("warmup_non_model_ratio must be in [0, 1], not ",
                                       options.warmup_non_model_ratio);
  }
  if (!(options.steady_cap_ratio > 0) || options.steady_cap_ratio > 1) {
    detail::fail<InvalidArgumentError>("steady_cap_ratio must be in (0, 1], not ",
                                       options.steady_cap_ratio);
  }
}

std::int64_t Gemini::budget_bytes(const PlacementContext& context) {
  const auto capacity = static_cast<double>(context.limits.capacity_bytes);
  if (context.warmup) return whole_bytes(capacity - options_.warmup_non_model_ratio * capacity);
  const bool traced = context.on_trace && context.compute_index >= 0;
  return whole_bytes(options_.steady_cap_ratio * capacity) -
         (traced ? context.trace->non_model_bytes[context.compute_index] : context.non_model_bytes);
}

std::vector<TensorId> Gemini::evict(const EvictionRequest& request) {
  return furthest_in_iteration(request);
}

std::int64_t Const::budget_bytes(const PlacementContext& context) {
  if (budget_)
    return std::min(budget_->bytes_of(context.limits.capacity_bytes), context.room_bytes);
  if (context.trace != trace_) {
    trace_ = context.trace;
    const bool known = trace_ && !trace_->non_model_bytes.empty();
    peak_non_model_bytes_ = known ? std::ranges::max(trace_->non_model_bytes) : 0;
  }
  return std::min(context.limits.room_beside(peak_non_model_bytes_), context.room_bytes);
}

std::vector<TensorId> Const::evict(const EvictionRequest& request) {
  return furthest_in_iteration(request);
}

}  // namespace twinmem::policies
