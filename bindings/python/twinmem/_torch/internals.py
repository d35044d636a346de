"""Every use of a name that PyTorch keeps private. Check this file first for a new PyTorch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, MutableMapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map as tree_map


def storage_key(tensor: torch.Tensor) -> int:
    """Tells storages apart, also on the meta device, where they have no address."""
    return int(tensor.untyped_storage()._cdata)


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each write that autograd sees."""
    return tensor._version


def count_writes(tensors: list[torch.Tensor]) -> None:
    """Tells autograd that these were written with no op."""
    torch.autograd.graph.increment_version(tensors)


def can_flatten(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that names the tensors inside it."""
    return dispatches(tensor) and bool(is_traceable_wrapper_subclass(tensor))


def flatten(wrapper: Any) -> tuple[dict[str, torch.Tensor], Any]:
    """The tensors directly inside it, by name, and what else `unflatten` needs."""
    names, context = wrapper.__tensor_flatten__()
    inner = {name: getattr(wrapper, name) for name in names}
    return {name: each for name, each in inner.items() if isinstance(each, torch.Tensor)}, context


def unflatten(
    kind: Any,
    inner: dict[str, torch.Tensor],
    context: Any,
    shape: torch.Size,
    strides: tuple[int, ...],
) -> torch.Tensor:
    made: torch.Tensor = kind.__tensor_unflatten__(inner, context, shape, strides)
    return made


def with_inner(wrapper: Any, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    """A new wrapper around other tensors. It keeps what is no tensor, such as a DTensor's mesh."""
    names, context = wrapper.__tensor_flatten__()
    inner = {name: getattr(wrapper, name) for name in names} | tensors
    return unflatten(type(wrapper), inner, context, wrapper.shape, wrapper.stride())


def empty_wrapper(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A tensor of the class, shape and dtype of `like` on `device`, with nothing inside."""
    with torch.inference_mode(like.is_inference()):
        made: torch.Tensor = torch.Tensor._make_wrapper_subclass(
            type(like),
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=like.dtype,
            device=device,
        )
    return made


def dispatches(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that takes over its own ops."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def has_post_accumulate_hooks(weight: torch.Tensor) -> bool:
    return bool(weight._post_accumulate_grad_hooks)


def parameter_table(module: nn.Module) -> MutableMapping[str, nn.Parameter | None]:
    """The module's own table, so it follows later assignments."""
    return module._parameters


def buffer_table(module: nn.Module) -> MutableMapping[str, torch.Tensor | None]:
    """The module's own table. That of a scripted module can only be read and assigned to."""
    return module._buffers


def non_persistent_buffers(module: nn.Module) -> Collection[str]:
    return module._non_persistent_buffers_set


class ScaleAwareOptimizer(Optimizer):
    """`GradScaler` leaves the gradients of such an optimizer scaled, and hands it the scale."""

    _step_supports_amp_scaling = True

    def _scale_of_gradients(self) -> torch.Tensor | None:
        return getattr(self, "grad_scale", None)


def takes_hooks(optimizer: Optimizer) -> bool:
    """False for a wrapper that never called the constructor of its base class."""
    return hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks")


def load_pre_hooks(optimizer: Optimizer) -> Iterable[Callable[..., Any]]:
    return optimizer._optimizer_load_state_dict_pre_hooks.values()


def load_post_hooks(optimizer: Optimizer) -> Iterable[Callable[..., Any]]:
    return optimizer._optimizer_load_state_dict_post_hooks.values()


def step_without_hooks(optimizer: Optimizer) -> Callable[..., Any]:
    """The `step` of the optimizer's class, without the wrapper in which PyTorch calls hooks."""
    step: Callable[..., Any] = inspect.unwrap(
        type(optimizer).step, stop=lambda step: not hasattr(step, "hooked")
    )
    return step


def step_with_hooks(
    step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
) -> Any:
    """Calls `step(optimizer, ...)` so that hooks and schedulers take it for the real step."""
    vars(optimizer)["_opt_called"] = True
    with_hooks: Callable[..., Any] = Optimizer.profile_hook_step(step)
    return with_hooks(optimizer, *args, **kwargs)


def is_scheduler_wrapper(step: object) -> bool:
    """Whether `step` is what a learning-rate scheduler puts around a step, to note its calls."""
    return hasattr(step, "_wrapped_by_lr_sched")
