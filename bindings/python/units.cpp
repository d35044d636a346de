#include <twinmem/runtime/detail/model/runtime_core.h>

#include "torch_casts.h"

namespace twinmem::python {
namespace {

using Call = detail::Units::Call;

/// This runs for each unit of each forward, so a plain Parameter takes no Python code.
std::shared_ptr<Call> enter_module(Runtime& runtime, const py::list& slots, std::string name,
                                   const py::type& plain_type, const py::function& take_apart) {
  std::vector<at::Tensor> used;
  std::vector<at::Tensor> own;
  std::vector<py::object> own_names;
  for (const py::handle each : slots) {
    const auto slot = py::reinterpret_borrow<py::tuple>(each);
    const py::object weight = slot[0](slot[1]);
    if (py::type::handle_of(weight).is(plain_type)) {
      own.push_back(used.emplace_back(weight.cast<at::Tensor>()));
      own_names.emplace_back(slot[2]);
    } else if (!weight.is_none()) {
      const auto [leaves, owned] =
          take_apart(slot[2], weight, slot[3]).cast<std::pair<Named, Named>>();
      for (const auto& leaf : leaves) used.push_back(leaf.second);
      for (const auto& [leaf_name, leaf] : owned) {
        own.push_back(leaf);
        own_names.push_back(py::str(leaf_name));
      }
    }
  }
  runtime.core().take_weights(own, [&](std::size_t i) { return own_names[i].cast<std::string>(); });
  const ReleasedGil released;
  return runtime.core().enter_unit(std::move(used), std::move(name));
}

}  // namespace

void bind_units(py::module_& module) {
  const py::class_<Call, std::shared_ptr<Call>> call(module, "UnitCall");
  py::reinterpret_borrow<py::class_<Runtime, Manager, std::shared_ptr<Runtime>>>(
      module.attr("Runtime"))
      .def(
          "enter_unit",
          [](Runtime& runtime, std::vector<at::Tensor> tensors, std::string name) {
            return runtime.core().enter_unit(std::move(tensors), std::move(name));
          },
          WithoutGil())
      .def("enter_module", &enter_module)
      .def("leave_unit",
           [](Runtime& runtime, Call& left, const std::vector<at::Tensor>& outputs,
              bool pin_backward) { runtime.core().leave_unit(left, outputs, pin_backward); });
}

}  // namespace twinmem::python
