#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/engine.h>

#include <twinmem/runtime/detail/torch/autograd.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {
namespace {

namespace ag = torch::autograd;

template <typename Callback, typename... Arguments>
void call_from_torch(const Callback& callback, const Arguments&... arguments) {
  try {
    callback(arguments...);
  } catch (const Error& error) {
    rethrow_through_torch(error);
  }
}

/// A tensor can have only one hook of this kind, so ours wraps the user's and calls it.
struct GradientHook final : ag::PostAccumulateGradHook {
  void operator()(const ag::Variable& weight) override {
    const GradientCallback own = callback;
    const bool is_new = weight.grad().use_count() == 1;
    if (users) (*users)(weight);
    call_from_torch(own, weight, is_new);
  }

  std::unique_ptr<ag::PostAccumulateGradHook> users;
  GradientCallback callback;
};

struct NodeHook final : ag::FunctionPreHook {
  explicit NodeHook(std::function<void()> callback) : callback(std::move(callback)) {}

  ag::variable_list operator()(const ag::variable_list& gradients) override {
    call_from_torch(callback);
    return gradients;
  }

  std::function<void()> callback;
};

struct DivertingHook final : ag::FunctionPreHook {
  ag::variable_list operator()(const ag::variable_list& gradients) override {
    const auto own = callback.lock();
    if (!own || !gradients.front().defined()) return gradients;
    call_from_torch(*own, gradients.front());
    return {at::Tensor()};
  }

  std::weak_ptr<std::function<void(const at::Tensor&)>> callback;
};

GradientHook* own_hook(const at::Tensor& weight) {
  const ag::AutogradMeta* meta = ag::impl::get_autograd_meta(weight);
  return meta != nullptr ? dynamic_cast<GradientHook*>(meta->post_acc_grad_hooks_.get()) : nullptr;
}

}  // namespace

void set_gradient_callback(const at::Tensor& weight, GradientCallback callback) {
  GradientHook* own = own_hook(weight);
  if (own == nullptr && !callback) return;
  auto& installed = ag::impl::materialize_autograd_meta(weight)->post_acc_grad_hooks_;
  if (!callback) {
    installed = std::exchange(own->users, nullptr);
  } else if (own != nullptr) {
    own->callback = std::move(callback);
  } else {
    auto hook = std::make_unique<GradientHook>();
    hook->users = std::move(installed);
    hook->callback = std::move(callback);
    installed = std::move(hook);
  }
}

bool has_gradient_callback(const at::Tensor& weight) {
  return own_hook(weight) != nullptr;
}

std::shared_ptr<void> divert_gradients(const at::Tensor& weight,
                                       std::function<void(const at::Tensor& gradient)> callback) {
  // A tensor holds its accumulator weakly, so the token must keep it.
  auto token = std::make_shared<std::pair<decltype(ag::impl::grad_accumulator(weight)),
                                          std::function<void(const at::Tensor&)>>>(
      ag::impl::grad_accumulator(weight), std::move(callback));
  auto hook = std::make_unique<DivertingHook>();
  hook->callback = std::shared_ptr<decltype(token->second)>(token, &token->second);
  token->first->add_pre_hook(std::move(hook));
  return token;
}

std::uint64_t next_node_number() {
  return at::sequence_number::peek();
}

std::uint64_t running_node_number() {
  const auto node = ag::get_current_node();
  return node ? node->sequence_nr() : UINT64_MAX;
}

void before_backward_of(const at::Tensor& output, std::uint64_t first_node,
                        std::function<void()> callback) {
  if (!output.defined() || !output.requires_grad()) return;
  const auto& node = output.grad_fn();
  if (!node || node->sequence_nr() < first_node) return;
  node->add_pre_hook(std::make_unique<NodeHook>(std::move(callback)));
}

int running_backward_id() {
  return ag::get_current_graph_task_id();
}

void keep_until_backward_ends(std::shared_ptr<void> token) {
  // The engine copies a callback before it calls it, so the token sits behind one more pointer.
  auto holder = std::make_shared<std::shared_ptr<void>>(std::move(token));
  ag::Engine::get_default_engine().queue_callback([holder] { holder->reset(); });
}

void call_when_backward_ends(std::function<void()> callback) {
  ag::Engine::get_default_engine().queue_callback(
      [callback = std::move(callback)] { call_from_torch(callback); });
}

}  // namespace twinmem::detail
