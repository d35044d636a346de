#include "bind.h"

namespace twinmem::python {

void bind_tools(py::module_& /*module*/) {}

}  // namespace twinmem::python
