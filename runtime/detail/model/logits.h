#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/runtime/runtime.h>

namespace twinmem::detail {

/// Tells when an allocation that failed was for the logits of a large vocabulary. No placement
/// helps then, since the loss needs them all at once.
class LogitsAdvice final : public EngineClient {
 public:
  explicit LogitsAdvice(const std::vector<NamedTensor>& weights);

  [[nodiscard]] std::string advise(const Engine& engine, std::int64_t asked_bytes) const override;

 private:
  /// The embedding and the head: the matrices with the most rows, if there are at most a few.
  std::vector<WeakStorage> tallest_;
  std::int64_t vocabulary_ = 0;
};

}  // namespace twinmem::detail
