#include <twinmem/tracer/memory_stats.h>
#include <twinmem/tracer/monitor.h>

#include "parameter_tracer.h"

namespace twinmem::python {

void bind_tracer(py::module_& module) {
  py::class_<MemoryMonitor>(module, "MemoryMonitor")
      .def("start", &MemoryMonitor::start)
      .def("finish", &MemoryMonitor::finish)
      .def("clear", &MemoryMonitor::clear)
      .def_property_readonly("time_stamps", &MemoryMonitor::time_stamps)
      .def_property_readonly("samples", &MemoryMonitor::samples)
      .def("to_json", &MemoryMonitor::to_json)
      .def("save", &MemoryMonitor::save, "path"_a);
  py::class_<SyncMemoryMonitor, MemoryMonitor>(module, "SyncMemoryMonitor",
                                               "Gives the exact peak between start() and finish().")
      .def(py::init<Device>(), "device"_a);
  py::class_<SamplingMemoryMonitor, MemoryMonitor>(module, "SamplingMemoryMonitor",
                                                   "Polls allocated memory from a thread.")
      .def(py::init<Device, double>(), "device"_a, "interval_seconds"_a = 1e-3);

  const auto by_place = [](auto list) {
    return [list](const MemoryStats& stats, const std::string& place) {
      return (stats.*list)(to_place(place));
    };
  };
  py::class_<MemoryStats>(module, "MemoryStats", "Memory in each period of an iteration.")
      .def("model_data_list", by_place(&MemoryStats::model_data_list), "place"_a = "device")
      .def("overall_list", by_place(&MemoryStats::overall_list), "place"_a = "device")
      .def("non_model_data_list", by_place(&MemoryStats::non_model_data_list), "place"_a = "device")
      .def_property_readonly("margin_bytes", &MemoryStats::margin_bytes);
  bind_parameter_tracer(module);
}

}  // namespace twinmem::python
