#pragma once

#include <memory>

#include "bind.h"

namespace twinmem::python {

/// Visits the object behind a policy that is written in Python.
int visit_policy(const PlacementPolicy& policy, visitproc visit, void* arg);

/// The deleter of a bound manager. It knows the manager's policy, for `policy_is_collectable`.
template <typename T>
struct PolicyOwner {
  void operator()(T* manager) const { drop(manager); }

  std::weak_ptr<PlacementPolicy> policy;
  void (*drop)(T*) = [](T* manager) { delete manager; };
};

/// Shows Python's collector that a manager holds its policy. Otherwise a policy that refers to its
/// manager would keep both, and all their memory, for ever.
template <typename T>
py::custom_type_setup policy_is_collectable() {
  return py::custom_type_setup([](PyHeapTypeObject* heap_type) {
    heap_type->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
    heap_type->ht_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
      Py_VISIT(Py_TYPE(self));
      auto* const instance = reinterpret_cast<py::detail::instance*>(self);
      // The collector can see an instance that is still being set up.
      if (!instance->simple_layout) return 0;
      const auto value = instance->get_value_and_holder();
      if (!value.holder_constructed()) return 0;
      const auto& manager = value.holder<std::shared_ptr<T>>();
      const auto* owner = std::get_deleter<PolicyOwner<T>>(manager);
      // If C++ holds the manager too, the policy is still needed.
      const auto policy = owner && manager.use_count() == 1 ? owner->policy.lock() : nullptr;
      return policy ? visit_policy(*policy, visit, arg) : 0;
    };
  });
}

}  // namespace twinmem::python
