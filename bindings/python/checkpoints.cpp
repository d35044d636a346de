#include <twinmem/runtime/detail/checkpoint/reader.h>
#include <twinmem/runtime/detail/checkpoint/writer.h>

#include "torch_casts.h"

namespace twinmem::python {

using detail::CheckpointReader;
using detail::CheckpointWriter;
using detail::Piece;

void bind_checkpoints(py::module_& module) {
  py::class_<Piece>(module, "Piece")
      .def(py::init<std::string, std::vector<std::string>, at::Tensor, std::vector<std::int64_t>,
                    std::int64_t>(),
           "section"_a, "names"_a, "values"_a, "shape"_a, "begin"_a = 0);

  py::class_<CheckpointWriter>(module, "CheckpointWriter")
      .def(py::init<std::filesystem::path>(), WithoutGil())
      .def_property_readonly("id", &CheckpointWriter::id)
      .def_static("write", &CheckpointWriter::write, WithoutGil())
      .def("commit", &CheckpointWriter::commit, WithoutGil())
      .def("close", &CheckpointWriter::close, WithoutGil());

  py::class_<CheckpointReader>(module, "CheckpointReader")
      .def(py::init<std::filesystem::path>(), WithoutGil())
      .def_property_readonly("is_checkpoint", &CheckpointReader::is_checkpoint)
      .def_property_readonly("extra",
                             [](const CheckpointReader& reader) { return reader.index().extra; })
      .def("types",
           [](const CheckpointReader& reader, const std::string& section) {
             py::dict types;
             const auto found = reader.index().sections.find(section);
             if (found == reader.index().sections.end()) return types;
             for (const auto& [name, tensor] : found->second) {
               types[py::str(name)] = py::make_tuple(tensor.type.dtype, tensor.type.shape);
             }
             return types;
           })
      .def("check", &CheckpointReader::check, "pieces"_a, "convert"_a, WithoutGil())
      .def("read", &CheckpointReader::read, WithoutGil());
}

}  // namespace twinmem::python
