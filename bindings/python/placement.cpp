// Presents Python policies to C++, and C++ policies to Python.
#include <cmath>

#include <absl/cleanup/cleanup.h>

#include <twinmem/placement/conformance.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

#include "callbacks.h"
#include "policy_owner.h"
#include "policy_views.h"

namespace twinmem::python {
namespace {

using Policy = std::shared_ptr<PlacementPolicy>;

std::string text_of(py::handle text) {
  return text.attr("encode")("utf-8", "backslashreplace").cast<std::string>();
}

TensorId to_id(py::handle item) {
  if (py::isinstance<CandidateCopy>(item)) return item.cast<const CandidateCopy&>().values.id;
  py::detail::make_caster<TensorId> id;
  if (PyIndex_Check(item.ptr()) == 0 || !id.load(item, false)) {
    throw std::invalid_argument("its answer holds " + text_of(py::repr(item)) +
                                ", which is an unknown id");
  }
  return py::detail::cast_op<TensorId>(id);
}

/// An iterator is read only until it has named `enough_bytes`, so that a generator stays lazy.
std::vector<TensorId> to_ids(py::handle answer, const TensorTable& table,
                             std::int64_t enough_bytes = kNever) {
  if (!py::isinstance<py::iterable>(answer)) {
    throw std::invalid_argument("it must return ids, not " + text_of(py::repr(answer)));
  }
  const bool lazy = PyIter_Check(answer.ptr()) != 0;
  std::vector<TensorId> ids;
  for (const py::handle item : answer) {
    const TensorId id = ids.emplace_back(to_id(item));
    if (!lazy) continue;
    if (id < 0 || id >= table.id_count() || std::ssize(ids) > table.id_count()) break;
    enough_bytes -= table.tensor(id).bytes;
    if (enough_bytes <= 0) break;
  }
  return ids;
}

std::int64_t to_budget(const py::object& answer) {
  const double bytes = PyNumber_Check(answer.ptr()) != 0 ? py::float_(answer).cast<double>() : NAN;
  if (std::isnan(bytes)) {
    throw std::invalid_argument("it must return a number of bytes, not " +
                                text_of(py::repr(answer)));
  }
  return bytes < static_cast<double>(kNever) ? static_cast<std::int64_t>(std::max(bytes, 0.0))
                                             : kNever;
}

/// Takes the GIL while the manager's lock is held. That cannot deadlock, since a thread that waits
/// for the lock gives the GIL up.
class PythonPolicy final : public PlacementPolicy {
 public:
  PythonPolicy(py::object policy, const py::str& name, bool budgets, bool prefetches,
               bool places_activations)
      : policy_(held_by_cpp(std::move(policy))),
        name_(text_of(name)),
        budgets_(budgets),
        prefetches_(prefetches),
        places_activations_(places_activations) {}

  std::vector<TensorId> evict(const EvictionRequest& request) override {
    return ask<RequestView>("evict", request, request.needed_bytes, [&](const py::object& answer) {
      return to_ids(answer, *request.tensors, request.needed_bytes);
    });
  }

  std::int64_t budget_bytes(const PlacementContext& context) override {
    return budgets_ ? ask<ContextView>("budget_bytes", context, 0, &to_budget) : context.room_bytes;
  }

  Prefetch prefetch(const PlacementContext& context) override {
    if (!prefetches_) return {};
    return ask<ContextView>("prefetch", context, 0, [&](const py::object& answer) -> Prefetch {
      if (answer.is_none()) return {};
      if (!py::hasattr(answer, "write_back")) return {.fetch = to_ids(answer, *context.tensors)};
      return {to_ids(answer.attr("fetch"), *context.tensors),
              to_ids(answer.attr("write_back"), *context.tensors)};
    });
  }

  [[nodiscard]] std::string name() const override { return name_; }
  [[nodiscard]] bool places_activations() const override { return places_activations_; }
  [[nodiscard]] PyObject* object() const { return policy_->ptr(); }

 private:
  template <typename Shown, typename Read>
  std::invoke_result_t<Read, py::object> ask(const char* method, const PlacementContext& context,
                                             std::int64_t needed_bytes, Read read) {
    const py::gil_scoped_acquire gil;
    // An adjustment can come while an exception is on its way out of an op.
    const py::error_scope raised;
    const auto view = std::make_shared<View>(context, needed_bytes);
    const absl::Cleanup detach = [&] {
      if (view.use_count() > 1) view->detach();
    };
    try {
      return read(policy_->attr(method)(Shown{{view}}));
    } catch (const py::error_already_set& error) {
      const std::string message = text_of(py::str(error.value()));
      if (error.matches(py::module_::import("twinmem._errors").attr("OutOfMemoryError"))) {
        throw OutOfMemoryError(message);
      }
      throw RaisedInPolicy(detail::text(method, "() of the policy \"", name_, "\" failed: ",
                                        text_of(error.type().attr("__name__")), ": ", message),
                           error);
    }
  }

  std::shared_ptr<py::object> policy_;
  std::string name_;
  bool budgets_;
  bool prefetches_;
  bool places_activations_;
};

void bind_native_policy(py::module_& module) {
  py::classh<PlacementPolicy>(module, "NativePolicy")
      .def_property_readonly("name", &PlacementPolicy::name)
      .def("evict",
           [](PlacementPolicy& policy, const RequestView& request) {
             return policy.evict(request.view->request());
           })
      .def("budget_bytes",
           [](PlacementPolicy& policy, const ContextView& context) {
             return policy.budget_bytes(context.view->request());
           })
      .def("prefetch", [](PlacementPolicy& policy, const ContextView& context) {
        Prefetch answer = policy.prefetch(context.view->request());
        return std::pair(std::move(answer.fetch), std::move(answer.write_back));
      });

  module.def("make_policy", [](const py::bytes& text) { return make_policy(text); });
  module.def("load_policy", [](const std::filesystem::path& path, const std::string& options) {
    return load_policy(path, options);
  });
  module.def("python_policy",
             [](py::object policy, const py::str& name, bool budgets, bool prefetches,
                bool places_activations) -> Policy {
               return std::make_shared<PythonPolicy>(std::move(policy), name, budgets, prefetches,
                                                     places_activations);
             });
  module.def("const_policy", [](py::handle budget) -> Policy {
    return std::make_shared<policies::Const>(to_size(budget, "budget"));
  });
  module.def("gemini_policy", [](double warmup_ratio, double steady_ratio) -> Policy {
    return std::make_shared<policies::Gemini>(policies::GeminiOptions{warmup_ratio, steady_ratio});
  });
  module.def("static_policy", [](double weights, double state) -> Policy {
    return std::make_shared<policies::Static>(policies::StaticOptions{weights, state});
  });
}

}  // namespace

int visit_policy(const PlacementPolicy& policy, visitproc visit, void* arg) {
  const auto* written = dynamic_cast<const PythonPolicy*>(&policy);
  return written != nullptr ? visit(written->object(), arg) : 0;
}

PolicyChoice to_policy(py::handle policy) {
  return py::module_::import("twinmem._placement").attr("to_native")(policy).cast<Policy>();
}

void bind_placement(py::module_& module) {
  module.attr("NEVER") = kNever;
  bind_policy_views(module);
  bind_native_policy(module);

  module.def("policy_names", &policy_names, "The built-in and the registered names, sorted.");
  module.def("register_policy", [](const std::string& name, py::object factory, bool replace) {
    register_policy(
        name,
        [factory = held_by_cpp(std::move(factory))] {
          const py::gil_scoped_acquire gil;
          return to_policy((*factory)()).get();
        },
        replace);
  });

  py::class_<ScenarioResult>(module, "ScenarioResult", "How a policy fared in one scenario.")
      .def_readonly("scenario", &ScenarioResult::scenario)
      .def_readonly("move_volume", &ScenarioResult::move_volume)
      .def_readonly("refused", &ScenarioResult::refused)
      .def("__repr__", [](const ScenarioResult& result) {
        return detail::text("ScenarioResult(\"", result.scenario,
                            "\", move_volume=", result.move_volume,
                            result.refused ? ", refused)" : ")");
      });
  module.def("check_policy", [](py::handle policy) { return check_policy(to_policy(policy)); });
}

}  // namespace twinmem::python
