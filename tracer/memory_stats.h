#pragma once

#include <cstdint>
#include <vector>

#include <twinmem/stateful_tensor/tensor_state.h>

namespace twinmem {

/// Memory in each period of an iteration. A period runs from one adjustment of the layout to the
/// next.
class TWINMEM_API MemoryStats {
 public:
  [[nodiscard]] const std::vector<std::int64_t>& model_data_list(
      Place place = Place::Device) const {
    return lists(place).model;
  }
  /// The peak of all memory. For the host it is the process's resident size at the period's end.
  [[nodiscard]] const std::vector<std::int64_t>& overall_list(Place place = Place::Device) const {
    return lists(place).overall;
  }
  /// The overall peak less the model data.
  [[nodiscard]] std::vector<std::int64_t> non_model_data_list(Place place = Place::Device) const;
  /// The device's capacity less the largest overall peak.
  [[nodiscard]] std::int64_t margin_bytes() const;

  void append(Place place, std::int64_t model_bytes, std::int64_t overall_bytes);
  void set_capacity(std::int64_t bytes) { capacity_bytes_ = bytes; }

 private:
  struct Lists {
    std::vector<std::int64_t> model;
    std::vector<std::int64_t> overall;
  };
  [[nodiscard]] const Lists& lists(Place place) const {
    return place == Place::Device ? device_ : host_;
  }

  Lists device_;
  Lists host_;
  std::int64_t capacity_bytes_ = 0;
};

}  // namespace twinmem
