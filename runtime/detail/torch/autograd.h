#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace at {
class Tensor;
}

// All that twinmem needs of autograd's internals, which change with the PyTorch version.
namespace twinmem::detail {

/// `is_new` says that nothing but the weight refers to the gradient, as after autograd made it.
using GradientCallback = std::function<void(const at::Tensor& weight, bool is_new)>;

/// Has `callback` run whenever a gradient has reached `weight.grad()`, after the user's own hook.
/// It replaces an earlier one, and null removes it.
void set_gradient_callback(const at::Tensor& weight, GradientCallback callback);
/// False also after PyTorch has put a hook of the user's in its place.
bool has_gradient_callback(const at::Tensor& weight);

/// Hands each gradient of `weight` to `callback` instead of adding it to `weight.grad()`, for as
/// long as the token lives.
std::shared_ptr<void> divert_gradients(const at::Tensor& weight,
                                       std::function<void(const at::Tensor& gradient)> callback);

/// Nodes are numbered as a thread makes them, and backward runs them from the highest number down.
std::uint64_t next_node_number();
/// The node that is running, or the highest number if none is.
std::uint64_t running_node_number();
/// Has `callback` run before the backward of `output`, if that node's number is `first_node` or
/// more.
void before_backward_of(const at::Tensor& output, std::uint64_t first_node,
                        std::function<void()> callback);

/// The backward call that this thread works for, or -1.
int running_backward_id();
/// Keeps `token` until the running backward call ends or fails.
void keep_until_backward_ends(std::shared_ptr<void> token);
/// Has `callback` run when the running backward call ends. If that fails, it is dropped instead.
void call_when_backward_ends(std::function<void()> callback);

}  // namespace twinmem::detail
