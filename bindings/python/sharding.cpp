#include "bind.h"

namespace twinmem::python {

void bind_sharding(py::module_& /*module*/) {}

}  // namespace twinmem::python
