#pragma once

#include "bind.h"

namespace twinmem::python {

void bind_doctor(py::module_& module);

}  // namespace twinmem::python
