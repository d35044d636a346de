"""Finds a model's units and hooks them, so that the core hears of each forward."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn

from twinmem import _core
from twinmem._leaves import Named, is_wrapper, named_leaves
from twinmem._tensors import tensors_in
from twinmem._torch import fsdp
from twinmem._torch.internals import parameter_table
from twinmem._torch.patches import Undoable, patch_method

_CONTAINERS = (nn.ModuleList, nn.Sequential)
_WHY_GRAPHS_END = (
    "twinmem fetches a block's weights here, so a graph cannot go on. Leave fullgraph=True out, or "
    "wrap each block before manage(): blocks[i] = torch.compile(block, fullgraph=True)"
)


def _keys(module: nn.Module) -> tuple[str, ...]:
    """A scripted module has no dict of Parameters, and runs nothing but PyTorch ops."""
    return () if isinstance(module, torch.jit.ScriptModule) else tuple(parameter_table(module))


class Hook:
    """Is hidden from Dynamo, and does nothing in a copy of the model."""

    def __init__(
        self, method: Callable[..., None], before_copy: Callable[[], None] | None = None
    ) -> None:
        self._method = method
        self._before_copy = before_copy

    def __getattr__(self, name: str) -> Any:
        # TorchScript asks each hook for its name, to compile it.
        hint = ", and cannot be scripted. Script the model before manage() or after close()"
        raise AttributeError(f"twinmem's hook has no {name}{hint if name == '__name__' else ''}")

    @torch.compiler.disable(reason=_WHY_GRAPHS_END)
    def __call__(self, _module: nn.Module, *arguments: object) -> None:
        self._method(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._before_copy is not None:
            self._before_copy()
        # A function that takes anything and returns None, and that unpickles without twinmem.
        return getattr, (contextlib.nullcontext(), "__exit__")


def _take_apart(name: str, weight: torch.Tensor, owner: nn.Module) -> tuple[Named, Named]:
    """The tensors that a forward uses for `weight`, and those that the runtime is to manage."""
    inside = named_leaves(name, weight, owner)
    # `functional_call` lends a module other tensors, which stay the caller's.
    if not isinstance(weight, nn.Parameter):
        return inside, []
    return inside, [*inside, (name, weight)] if is_wrapper(weight) else inside


class _Calls(threading.local):
    def __init__(self) -> None:
        self.open: list[_core.UnitCall | None] = []


class Unit:
    """A module whose weights are pinned together around its forward and its backward."""

    def __init__(
        self,
        core: _core.Runtime,
        name: str,
        module: nn.Module,
        whole: bool,
        runtime: object,
        is_root: bool,
        left_out: Collection[tuple[nn.Module, str]],
    ) -> None:
        """`left_out` has the modules and keys of weights that FSDP2 gathers."""
        self._core, self._name = core, name
        # The model's hooks keep the runtime alive, whether or not the user keeps it.
        self._runtime = runtime
        owners = module.named_modules(prefix=name) if whole else [(name, module)]
        # Parameters are looked up at each call, since an assignment can replace them.
        self._slots = [
            (parameter_table(owner).get, key, f"{prefix}.{key}" if prefix else key, owner)
            for prefix, owner in owners
            for key in _keys(owner)
            if (owner, key) not in left_out
        ]
        self._pin_backward = type(module) is not nn.Embedding
        self._calls = _Calls()
        settle = self._settle if is_root else None
        self._handles: list[Undoable] = [
            module.register_forward_pre_hook(Hook(self._enter, settle), prepend=True),
            # Recomputation for a checkpoint ends with an exception once it has what it needs.
            module.register_forward_hook(Hook(self._leave), always_call=True),
        ]

    def show_to_compiler(self, module: nn.Module) -> None:
        """Dynamo starts no graph in PyTorch's own code, so this gives it a frame to start in."""
        self._handles.append(patch_method(module, "forward", _forward_for(repr(module))))

    def _settle(self) -> None:
        """`torch.save` tells storages apart by address, so no update may move one halfway."""
        self._core.settle()

    def _enter(self, _inputs: object) -> None:
        calls = self._calls.open
        calls.append(None)
        calls[-1] = self._core.enter_module(self._slots, self._name, nn.Parameter, _take_apart)

    def _leave(self, _inputs: object, output: Any) -> None:
        call = self._calls.open.pop() if self._calls.open else None
        if call is not None:
            outputs = list(tensors_in(output)) if torch.is_grad_enabled() else []
            self._core.leave_unit(call, outputs, self._pin_backward)

    def forget_calls(self) -> None:
        """Ends forwards that Ctrl-C cut short, for which PyTorch calls no hook."""
        self._calls.open.clear()

    def remove(self) -> None:
        self.forget_calls()
        # A forward that has begun still calls the hooks that it found.
        self._slots.clear()
        for handle in self._handles:
            handle.remove()


def structure_of(model: nn.Module) -> list[tuple[nn.Module, type, tuple[str, ...]]]:
    """What the units depend on. `fully_shard` changes the class of a module."""
    return [(module, type(module), _keys(module)) for module in model.modules()]


def _is_stock(module: nn.Module) -> bool:
    return getattr(type(module).forward, "__module__", "").startswith("torch.nn.")


def _is_stock_block(module: nn.Module) -> bool:
    """Whether it is a Sequential of PyTorch's own layers, with no container inside."""
    inside = list(module.modules())[1:]
    return (
        isinstance(module, nn.Sequential)
        and all(map(_is_stock, [module, *inside]))
        and not any(isinstance(each, _CONTAINERS) for each in inside)
    )


def hook_units(
    core: _core.Runtime,
    roots: Sequence[tuple[str, nn.Module]],
    runtime: object,
    compiling: bool = False,
) -> list[Unit]:
    """A unit is a repeated block, or a module outside any that owns parameters, or a root.

    Each unit's hooks end a graph. So with `compiling`, a repeated Sequential of PyTorch's own
    layers is one unit too.
    """
    units: list[Unit] = []
    seen: set[nn.Module] = set()
    left_out = {slot for _, root in roots for slot in fsdp.sharded_weights(root)}

    def visit(name: str, module: nn.Module, repeated: bool) -> None:
        if module in seen or isinstance(module, torch.jit.ScriptModule):
            return
        seen.add(module)
        whole = repeated and (
            not isinstance(module, _CONTAINERS) or (compiling and _is_stock_block(module))
        )
        is_root = any(module is root for _, root in roots)
        if is_root or next(module.parameters(recurse=whole), None) is not None:
            units.append(Unit(core, name, module, whole, runtime, is_root, left_out))
            is_leaf = whole or next(module.children(), None) is None
            if compiling and is_leaf and _is_stock(module) and "forward" not in vars(module):
                units[-1].show_to_compiler(module)
        if not whole:
            for key, child in module.named_children():
                visit(f"{name}.{key}" if name else key, child, isinstance(module, _CONTAINERS))

    for name, root in roots:
        visit(name, root, False)
    return units


@functools.cache
def _forward_for(_description: str) -> Callable[..., Any]:
    """Dynamo keeps only a few graphs for each code object, so each kind of module gets its own."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return type(self).forward(self, *args, **kwargs)

    forward.__code__ = forward.__code__.replace(
        co_name=f"forward_{_forward_for.cache_info().misses}"
    )
    return forward
