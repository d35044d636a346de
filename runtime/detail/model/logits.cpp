#include <algorithm>

#include <twinmem/runtime/detail/model/logits.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem::detail {
namespace {

/// An encoder and a decoder may each have an embedding.
constexpr std::size_t kMostTallest = 3;
/// Smaller logits than this part of the capacity are not what fills it.
constexpr std::int64_t kNotableDivisor = 8;

}  // namespace

LogitsAdvice::LogitsAdvice(const std::vector<NamedTensor>& weights) {
  for (const auto& [name, weight] : weights) {
    if (weight.dim() != 2 || weight.size(0) < std::max(vocabulary_, 2 * weight.size(1))) continue;
    if (weight.size(0) > vocabulary_) tallest_.clear();
    vocabulary_ = weight.size(0);
    tallest_.push_back(weight.storage().getWeakStorageImpl());
  }
  if (tallest_.size() > kMostTallest || vocabulary_ == 0) tallest_.clear();
}

std::string LogitsAdvice::advise(const Engine& engine, std::int64_t asked_bytes) const {
  const auto used_last = [&](const WeakStorage& storage) {
    const Managed found = locate(c10::Storage(storage.lock()));
    return found && found.id == engine.last_used(TensorKind::Weight);
  };
  if (std::ranges::none_of(tallest_, used_last) || asked_bytes % (2 * vocabulary_) != 0 ||
      asked_bytes < engine.limits().capacity_bytes / kNotableDivisor) {
    return "";
  }
  return text(". This request is for the logits of a vocabulary of ", vocabulary_,
              ", which the loss needs all at once. A fused loss never makes them: use Liger's ",
              "kernels (use_liger_kernel=True in a Trainer) or a chunked cross-entropy");
}

}  // namespace twinmem::detail
