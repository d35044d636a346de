#include <algorithm>

#include <twinmem/tracer/memory_stats.h>

namespace twinmem {

std::vector<std::int64_t> MemoryStats::non_model_data_list(Place place) const {
  std::vector<std::int64_t> result = lists(place).overall;
  for (std::size_t i = 0; i < result.size(); ++i) {
    result[i] = std::max<std::int64_t>(result[i] - lists(place).model[i], 0);
  }
  return result;
}

std::int64_t MemoryStats::margin_bytes() const {
  const auto& peaks = device_.overall;
  return capacity_bytes_ - (peaks.empty() ? 0 : *std::max_element(peaks.begin(), peaks.end()));
}

void MemoryStats::append(Place place, std::int64_t model_bytes, std::int64_t overall_bytes) {
  Lists& own = place == Place::Device ? device_ : host_;
  own.model.push_back(model_bytes);
  own.overall.push_back(overall_bytes);
}

}  // namespace twinmem
