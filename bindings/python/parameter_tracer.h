#pragma once

#include "bind.h"

namespace twinmem::python {

void bind_parameter_tracer(py::module_& module);

}  // namespace twinmem::python
