#include "bind.h"

namespace twinmem::python {

void bind_checkpoints(py::module_& /*module*/) {}

}  // namespace twinmem::python
