#include <twinmem/stateful_tensor/detail/fail.h>

#include "bind.h"

namespace twinmem::python {

PolicyChoice to_policy(py::handle policy) {
  if (py::isinstance<py::str>(policy)) return policy.cast<std::string>();
  if (py::isinstance<PlacementPolicy>(policy))
    return policy.cast<std::shared_ptr<PlacementPolicy>>();
  detail::fail<InvalidArgumentError>("policy must be a name or a PlacementPolicy, not ",
                                     py::repr(policy).cast<std::string>());
}

void bind_placement(py::module_& module) {
  module.attr("NEVER") = kNever;
  const py::classh<PlacementPolicy> base(module, "PlacementPolicy");
  py::classh<policies::Auto, PlacementPolicy>(module, "Auto").def(py::init<>());
  py::classh<policies::Cpu, PlacementPolicy>(module, "Cpu").def(py::init<>());
  py::classh<policies::Cuda, PlacementPolicy>(module, "Cuda").def(py::init<>());
}

}  // namespace twinmem::python
