#include "bind.h"

namespace twinmem::python {

void bind_optim(py::module_& /*module*/) {}

}  // namespace twinmem::python
