#include <twinmem/runtime/detail/activations/forward_scope.h>
#include <twinmem/runtime/detail/torch/autograd.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {
namespace {

/// Innermost last. It is reached through a pointer, since ops also run while a thread exits.
thread_local std::vector<std::weak_ptr<ForwardScope>>* scopes = nullptr;

}  // namespace

std::string ForwardScope::name_for(std::string_view what, int number) const {
  return text(what, " ", number, name.empty() ? "" : " of ", name);
}

std::shared_ptr<ForwardScope> open_forward_scope(std::weak_ptr<Activations> owner,
                                                 std::string name) {
  struct ThreadScopes {
    std::vector<std::weak_ptr<ForwardScope>> list;
    ThreadScopes() { scopes = &list; }
    ~ThreadScopes() { scopes = nullptr; }
  };
  thread_local ThreadScopes own;
  const auto outer = current_forward_scope();
  auto scope = std::make_shared<ForwardScope>(
      ForwardScope{.owner = std::move(owner),
                   .name = std::move(name),
                   .regions = outer ? outer->regions : std::make_shared<OpenRegions>()});
  own.list.push_back(scope);
  return scope;
}

std::shared_ptr<ForwardScope> current_forward_scope() {
  for (; scopes != nullptr && !scopes->empty(); scopes->pop_back()) {
    if (auto scope = scopes->back().lock()) {
      return running_backward_id() < 0 && !in_forked_child() ? scope : nullptr;
    }
  }
  return nullptr;
}

}  // namespace twinmem::detail
