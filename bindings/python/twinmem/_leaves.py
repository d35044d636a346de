"""The one seam for tensor subclasses. The core moves and saves only the plain tensors inside them.

A *wrapper* has no memory of its own, and names the tensors inside it in `__tensor_flatten__`, as
torchao's and DTensors do. A *leaf* is a plain tensor. bitsandbytes' weights are leaves that keep
further leaves, their scales, in attributes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import nn

from twinmem import _bitsandbytes, _core
from twinmem._errors import InvalidArgumentError
from twinmem._torch import dtensors, fsdp, internals, patches

Named = list[tuple[str, torch.Tensor]]

_PLAIN = (nn.Parameter, torch.Tensor)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is a wrapper whose leaves may be managed."""
    return (
        type(tensor) not in _PLAIN
        and internals.can_flatten(tensor)
        and tensor.layout == torch.strided
    )


def named_leaves(name: str, tensor: torch.Tensor, owner: nn.Module | None = None) -> Named:
    """The leaves of `tensor`, such as "weight.scale". `owner` is the module that it belongs to.

    A tensor that cannot be taken apart is its own leaf.
    """
    if type(tensor) in _PLAIN:
        return [(name, tensor)]
    if dtensors.is_dtensor(tensor):
        dtensors.see_ops_inside(tensor)
        return named_leaves(name, dtensors.local_of(tensor))
    if is_wrapper(tensor):
        # Its leaves may be about to be managed.
        patches.see_ops_inside(type(tensor))
        inner = internals.flatten(tensor)[0].items()
        return [leaf for key, each in inner for leaf in named_leaves(f"{name}.{key}", each)]
    beside = _bitsandbytes.tensors_beside(tensor, owner).items()
    return [(name, tensor), *((f"{name}.{key}", each) for key, each in beside)]


def leaves(tensor: torch.Tensor, owner: nn.Module | None = None) -> list[torch.Tensor]:
    return [leaf for _, leaf in named_leaves("", tensor, owner)]


def module_leaves(module: nn.Module, prefix: str = "") -> tuple[Named, Named]:
    """The leaves of the weights and those of the buffers, each once."""
    weights: dict[int, tuple[str, torch.Tensor]] = {}
    buffers: dict[int, tuple[str, torch.Tensor]] = {}
    sharded = fsdp.sharded_weights(module)
    for path, owner in module.named_modules(prefix=prefix):
        for found, own in (
            (weights, nn.Module.named_parameters),
            (buffers, nn.Module.named_buffers),
        ):
            for name, present in own(owner, path, recurse=False):
                tensor = sharded.get((owner, name.rpartition(".")[2]), present)
                for leaf_name, leaf in named_leaves(name, tensor, owner):
                    found.setdefault(id(leaf), (leaf_name, leaf))
    return list(weights.values()), list(buffers.values())


def with_leaves(
    tensor: torch.Tensor, replace: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """A new tensor like `tensor`, with `replace(leaf)` for each leaf."""
    if not is_wrapper(tensor):
        return replace(tensor)
    if not dtensors.is_dtensor(tensor):
        patches.see_ops_inside(type(tensor))
    inner = internals.flatten(tensor)[0].items()
    made = internals.with_inner(tensor, {key: with_leaves(each, replace) for key, each in inner})
    follow_leaves([made])
    return made


def follow_leaves(tensors: Iterable[torch.Tensor]) -> None:
    """Has each wrapper, which stays the same object, appear on the device of its leaves."""
    for tensor in filter(is_wrapper, tensors):
        inner = list(internals.flatten(tensor)[0].values())
        follow_leaves(inner)
        if inner and inner[0].device != tensor.device:
            _core.assign_data(tensor, internals.empty_wrapper(tensor, inner[0].device))


def check_plain(name: str, tensor: torch.Tensor, reason: str) -> None:
    """Refuses a subclass that takes over its own ops, by its class."""
    if internals.dispatches(tensor):
        raise InvalidArgumentError(f"{name} is of the class {type(tensor).__name__}, {reason}")


def check_movable(named: Named) -> None:
    """Refuses the leaves that have no plain memory to move."""
    for name, leaf in named:
        if nn.parameter.is_lazy(leaf):
            raise InvalidArgumentError(f"{name} has no shape yet. Run the lazy module once first")
        way_out = "Use a plain tensor, or a dense subclass that has __tensor_flatten__"
        check_plain(name, leaf, f"which twinmem cannot move. {way_out}")
