#include "policy_views.h"

#include <array>

#include <pybind11/native_enum.h>

#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem::python {

/// Trace is bound later, so a signature here has to spell its name out.
struct TraceOrNone : py::object {
  PYBIND11_OBJECT_DEFAULT(TraceOrNone, py::object, PyObject_Type)
};

}  // namespace twinmem::python

template <>
struct pybind11::detail::handle_type_name<twinmem::python::TraceOrNone> {
  static constexpr auto name = const_name("twinmem._core.Trace | None");
};

namespace twinmem::python {
namespace {

constexpr std::array kOrders = {Order::Registration, Order::LeastRecentlyUsed,
                                Order::FurthestNextUse, Order::FurthestInIteration};

class Snapshot final : public TensorTable {
 public:
  explicit Snapshot(const TensorTable& table) : candidate_count_(table.candidate_count()) {
    for (TensorId id = 0; id < table.id_count(); ++id) tensors_.emplace_back(table.tensor(id));
    for (const Order order : kOrders) {
      auto& links = links_.at(static_cast<std::size_t>(order));
      links.resize(tensors_.size() + 1);
      std::optional<TensorId> id;
      do {
        const TensorId previous = id.value_or(-1);
        links[previous + 1] = id = table.candidate_after(order, id);
      } while (id);
    }
  }

  [[nodiscard]] TensorId id_count() const override {
    return static_cast<TensorId>(tensors_.size());
  }
  [[nodiscard]] Candidate tensor(TensorId id) const override {
    if (id < 0 || id >= id_count()) detail::fail<PolicyError>("no tensor has the id ", id);
    Candidate found = tensors_[id].values;
    found.name = tensors_[id].name;
    return found;
  }
  [[nodiscard]] std::int64_t candidate_count() const override { return candidate_count_; }
  [[nodiscard]] std::optional<TensorId> candidate_after(
      Order order, std::optional<TensorId> previous) const override {
    return links_.at(static_cast<std::size_t>(order)).at(previous.value_or(-1) + 1);
  }

 private:
  std::vector<CandidateCopy> tensors_;
  /// For each order: the first candidate, then what follows each id.
  std::array<std::vector<std::optional<TensorId>>, kOrders.size()> links_;
  std::int64_t candidate_count_;
};

struct CandidatesView {
  std::shared_ptr<View> view;
  Order order = Order::Registration;

  [[nodiscard]] Candidates range() const { return view->request().candidates.by(order); }
};

struct CandidateWalk {
  CandidatesView candidates;
  std::optional<TensorId> id;

  CandidateCopy next() {
    const TensorTable& table = *candidates.view->request().tensors;
    const std::optional<TensorId> following = table.candidate_after(candidates.order, id);
    if (!following) throw py::stop_iteration();
    id = following;
    return CandidateCopy(table.tensor(*id));
  }
};

void bind_candidate(py::module_& module) {
  const auto field = [](auto member) {
    return [member](const CandidateCopy& candidate) { return candidate.values.*member; };
  };
  py::class_<CandidateCopy>(module, "Candidate", "What a policy may know of a tensor.")
      .def_property_readonly("id", field(&Candidate::id))
      .def_readonly("name", &CandidateCopy::name)
      .def_property_readonly(
          "kind", [](const CandidateCopy& candidate) { return from_kind(candidate.values.kind); })
      .def_property_readonly("bytes", field(&Candidate::bytes))
      .def_property_readonly("dirty", field(&Candidate::dirty))
      .def_property_readonly("on_device", field(&Candidate::on_device))
      .def_property_readonly("pinned", field(&Candidate::pinned))
      .def_property_readonly("last_use", field(&Candidate::last_use))
      .def_property_readonly("next_use", field(&Candidate::next_use))
      .def("__eq__",
           [](const CandidateCopy& candidate, const py::object& other) {
             return py::isinstance<CandidateCopy>(other) &&
                    other.cast<const CandidateCopy&>().values.id == candidate.values.id;
           })
      .def("__hash__", field(&Candidate::id))
      .def("__repr__", [](const CandidateCopy& candidate) {
        const Candidate& values = candidate.values;
        return detail::text(
            "Candidate(id=", values.id, ", name=\"", candidate.name, "\", bytes=", values.bytes,
            ", last_use=", values.last_use,
            ", next_use=", values.next_use == kNever ? "NEVER" : detail::text(values.next_use),
            ")");
      });
}

void bind_candidates(py::module_& module) {
  py::native_enum<Order>(module, "Order", "enum.Enum", "Orders in which to walk the candidates.")
      .value("REGISTRATION", Order::Registration)
      .value("LEAST_RECENTLY_USED", Order::LeastRecentlyUsed)
      .value("FURTHEST_NEXT_USE", Order::FurthestNextUse)
      .value("FURTHEST_IN_ITERATION", Order::FurthestInIteration)
      .finalize();
  py::class_<CandidateWalk>(module, "CandidateWalk")
      .def("__iter__", [](const py::object& self) { return self; })
      .def("__next__", &CandidateWalk::next);
  py::class_<CandidatesView>(module, "Candidates", "The tensors that can be evicted now.")
      .def(
          "by",
          [](const CandidatesView& self, Order order) { return CandidatesView{self.view, order}; },
          "order"_a)
      .def(
          "take",
          [](const CandidatesView& self, std::int64_t bytes) { return self.range().take(bytes); },
          "bytes"_a, "The ids from the front that together hold at least `bytes`, or all.")
      .def("__len__", [](const CandidatesView& self) { return self.range().size(); })
      .def("__iter__", [](const CandidatesView& self) { return CandidateWalk{self, std::nullopt}; })
      .def("__reversed__",
           [](const py::object& self) { return py::list(self).attr("__reversed__")(); })
      .def("__getitem__", [](const py::object& self, const py::object& index) {
        return py::list(self).attr("__getitem__")(index);
      });
}

void bind_context(py::module_& module) {
  py::class_<PlacementLimits>(module, "PlacementLimits", "The limits that placement works under.")
      .def_readonly("capacity_bytes", &PlacementLimits::capacity_bytes)
      .def_readonly("model_data_bytes", &PlacementLimits::model_data_bytes)
      .def_readonly("slack_bytes", &PlacementLimits::slack_bytes)
      .def("room_beside", &PlacementLimits::room_beside, "non_model_bytes"_a);

  const auto field = [](auto member) {
    return [member](const ContextView& context) { return context.view->request().*member; };
  };
  py::class_<ContextView>(module, "PlacementContext", "The situation at one adjustment.")
      .def_property_readonly("warmup", field(&PlacementContext::warmup))
      .def_property_readonly("on_trace", field(&PlacementContext::on_trace))
      .def_property_readonly("compute_index", field(&PlacementContext::compute_index))
      .def_property_readonly("limits", field(&PlacementContext::limits))
      .def_property_readonly("non_model_bytes", field(&PlacementContext::non_model_bytes))
      .def_property_readonly("room_bytes", field(&PlacementContext::room_bytes))
      .def_property_readonly("model_bytes", field(&PlacementContext::model_bytes))
      .def_property_readonly("held_bytes", field(&PlacementContext::held_bytes))
      .def_property_readonly("demand_bytes", field(&PlacementContext::demand_bytes))
      .def_property_readonly("demand",
                             [](const ContextView& context) {
                               const auto ids = context.view->request().demand;
                               return std::vector(ids.begin(), ids.end());
                             })
      .def_property_readonly("trace",
                             [](const ContextView& context) {
                               const auto& trace = context.view->request().trace;
                               return TraceOrNone(py::cast(std::const_pointer_cast<Trace>(trace)));
                             })
      .def_property_readonly(
          "candidates", [](const ContextView& context) { return CandidatesView{context.view}; })
      .def_property_readonly(
          "id_count",
          [](const ContextView& context) { return context.view->request().tensors->id_count(); })
      .def(
          "tensor",
          [](const ContextView& context, TensorId id) {
            return CandidateCopy(context.view->request().tensors->tensor(id));
          },
          "id"_a, "Any tensor, evictable or not.");
  py::class_<RequestView, ContextView>(module, "EvictionRequest",
                                       "A context, and the bytes that must leave the device.")
      .def_property_readonly("needed_bytes", field(&EvictionRequest::needed_bytes));
}

}  // namespace

View::View(const PlacementContext& context, std::int64_t needed_bytes)
    : request_{context, needed_bytes} {}

void View::detach() {
  demand_.assign(request_.demand.begin(), request_.demand.end());
  snapshot_ = std::make_unique<Snapshot>(*request_.tensors);
  request_.demand = demand_;
  request_.tensors = snapshot_.get();
  request_.candidates = Candidates(*snapshot_);
}

void bind_policy_views(py::module_& module) {
  bind_candidate(module);
  bind_candidates(module);
  bind_context(module);
}

}  // namespace twinmem::python
