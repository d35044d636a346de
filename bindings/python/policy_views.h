#pragma once

#include <memory>
#include <vector>

#include "bind.h"

namespace twinmem::python {

/// What a Python policy is shown. It reads the manager's own table during the call, and a copy
/// afterwards if Python has kept a reference. Calls need the GIL.
class View {
 public:
  View(const PlacementContext& context, std::int64_t needed_bytes);

  /// Copies the table, which is about to change.
  void detach();
  [[nodiscard]] const EvictionRequest& request() const { return request_; }

 private:
  EvictionRequest request_;
  std::vector<TensorId> demand_;
  std::unique_ptr<TensorTable> snapshot_;
};

struct ContextView {
  std::shared_ptr<View> view;
};

struct RequestView : ContextView {};

/// A candidate that owns its name.
struct CandidateCopy {
  explicit CandidateCopy(const Candidate& candidate) : values(candidate), name(candidate.name) {
    values.name = {};
  }

  Candidate values;
  std::string name;
};

void bind_policy_views(py::module_& module);

}  // namespace twinmem::python
