#include <twinmem/runtime/detail/checkpoint/loading.h>
#include <twinmem/runtime/detail/checkpoint/members.h>
#include <twinmem/runtime/detail/checkpoint/saving.h>
#include <twinmem/runtime/detail/checkpoint/streaming.h>
#include <twinmem/runtime/detail/model/agreement.h>

#include "callbacks.h"
#include "torch_casts.h"

namespace twinmem::python {
namespace {

using detail::CheckpointReader;
using detail::Draft;
using detail::OptimizerEntry;
using detail::Piece;
using detail::Restoration;
using detail::SavedMembers;

/// Calls Python from a stage of a save or a load. The other ranks learn the type of what it raises.
template <typename... Arguments>
void call_in_stage(const py::object& function, Arguments... arguments) {
  const py::gil_scoped_acquire gil;
  try {
    function(arguments...);
  } catch (const py::error_already_set& error) {
    throw RaisedInStage(error);
  }
}

/// Runs a save or a load. A rank that has not failed raises the same type of error as one that has.
template <typename Protocol>
void run_protocol(Protocol protocol, Runtime& runtime, const std::filesystem::path& path,
                  const py::object& callback) {
  try {
    const ReleasedGil released;
    const auto ranks = [&] {
      const detail::Lock lock;
      return runtime.core().distribution();
    }();
    protocol(runtime.core(), ranks.get(), path,
             [&](auto& contents) { call_in_stage(callback, &contents); });
  } catch (const RaisedInStage& error) {
    throw error.cause;
  } catch (const detail::RelayedError& error) {
    const py::module_ errors = py::module_::import("twinmem._errors");
    py::set_error(py::getattr(errors, error.original_type().c_str(), errors.attr("Error")),
                  error.what());
    throw py::error_already_set();
  }
}

std::function<void()> later(py::object work) {
  return [work = held_by_cpp(std::move(work))] { call_in_stage(*work); };
}

void bind_contents(py::module_& module) {
  py::class_<Piece>(module, "Piece")
      .def(py::init([](std::string section, std::vector<std::string> names, at::Tensor values,
                       const std::optional<at::Tensor>& follows) {
             std::vector<std::int64_t> shape = values.sizes().vec();
             return Piece{std::move(section),
                          std::move(names),
                          std::move(values),
                          std::move(shape),
                          0,
                          follows.value_or(at::Tensor())};
           }),
           "section"_a, "names"_a, "values"_a, "follows"_a = py::none())
      .def(
          "as_range",
          [](Piece piece, std::vector<std::int64_t> whole_shape, std::int64_t begin) {
            piece.shape = std::move(whole_shape);
            piece.begin = begin;
            return piece;
          },
          "whole_shape"_a, "begin"_a, "The same values as a row-major range of a larger tensor.");

  py::class_<SavedMembers>(module, "SavedMembers")
      .def(py::init<std::vector<Piece>, std::vector<std::vector<Piece>>, std::vector<at::Tensor>>(),
           "model"_a, "members"_a, "stepped"_a);

  using Groups = std::vector<std::pair<std::vector<at::Tensor>, std::string>>;
  py::class_<OptimizerEntry>(module, "OptimizerEntry")
      .def(py::init([](std::string role, int index, std::string kind, const Groups& groups,
                       std::optional<std::shared_ptr<detail::DeferredUpdates>> updates) {
        OptimizerEntry entry{
            std::move(role), index, std::move(kind), {}, std::move(updates).value_or(nullptr)};
        for (const auto& [weights, settings] : groups) entry.groups.push_back({weights, settings});
        return entry;
      }))
      .def_property_readonly("pointer", &OptimizerEntry::pointer);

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
      .def("check_index", &CheckpointReader::check_index)
      .def(
          "read_or_refer",
          [](CheckpointReader& reader, const std::vector<Piece>& pieces, Runtime& runtime) {
            reader.read_or_refer(pieces, runtime.core());
          },
          WithoutGil())
      .def("read", &CheckpointReader::read, WithoutGil());
}

}  // namespace

void bind_checkpoints(py::module_& module) {
  bind_contents(module);

  py::class_<Draft>(module, "Draft", "It is good only during the call that it is given to.")
      .def_property_readonly("rank", &Draft::rank)
      .def("add_model", &Draft::add_model)
      .def("add_members",
           [](Draft& draft, Runtime& runtime, const SavedMembers& all) {
             detail::add_members(runtime.core(), draft, all);
           })
      .def("add", &Draft::add)
      .def("add_random_state", &Draft::add_random_state)
      .def("add_optimizer", &Draft::add_optimizer, WithoutGil())
      .def("describes", &Draft::describes)
      .def("describe", &Draft::describe);

  py::class_<Restoration>(module, "Restoration", "It is good only until the load ends.")
      .def_property_readonly("reader", &Restoration::reader)
      .def("optimizer_count", &Restoration::optimizer_count)
      .def("add_model", &Restoration::add_model, "pieces"_a, "convert"_a, WithoutGil())
      .def(
          "add_members",
          [](Restoration& restoration, Runtime& runtime, const SavedMembers& all, bool resumes) {
            detail::add_members(runtime.core(), restoration, all, resumes);
          },
          WithoutGil())
      .def("add", &Restoration::add, WithoutGil())
      .def("check", &Restoration::check, WithoutGil())
      .def("add_random_state", &Restoration::add_random_state, WithoutGil())
      .def(
          "add_optimizer",
          [](Restoration& restoration, const OptimizerEntry& optimizer) {
            detail::SavedOptimizer saved = restoration.add_optimizer(optimizer);
            return std::tuple(std::move(saved.names), std::move(saved.settings),
                              std::move(saved.converted_steps));
          },
          WithoutGil())
      .def("add_moments", &Restoration::add_moments)
      .def("on_reserve",
           [](Restoration& self, py::object work) { self.on_reserve(later(std::move(work))); })
      .def("on_finish",
           [](Restoration& self, py::object work) { self.on_finish(later(std::move(work))); });

  module.def("copy_out", &detail::copy_out, WithoutGil());
  module.def("copy_in", &detail::copy_in, WithoutGil());
  module.def("save_checkpoint",
             [](Runtime& runtime, const std::filesystem::path& folder, const py::object& fill) {
               run_protocol(&detail::save_checkpoint, runtime, folder, fill);
             });
  module.def("load_checkpoint",
             [](Runtime& runtime, const std::filesystem::path& path, const py::object& plan) {
               run_protocol(&detail::load_checkpoint, runtime, path, plan);
             });
}

}  // namespace twinmem::python
