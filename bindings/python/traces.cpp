#include "bind.h"

namespace twinmem::python {

void bind_traces(py::module_& /*module*/) {}

}  // namespace twinmem::python
