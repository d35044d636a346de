"""Finds a model's units and hooks them, so that the core hears of each forward."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from twinmem import _core
from twinmem._tensors import tensors_in
from twinmem._torch.internals import parameter_table, version_of

_CONTAINERS = (nn.ModuleList, nn.Sequential)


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

    @torch.compiler.disable
    def __call__(self, _module: nn.Module, *arguments: object) -> None:
        self._method(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._before_copy is not None:
            self._before_copy()
        # A function that takes anything and returns None, and that unpickles without twinmem.
        return getattr, (contextlib.nullcontext(), "__exit__")


class _Calls(threading.local):
    def __init__(self) -> None:
        self.open: list[_core.UnitCall | None] = []


class Unit:
    """A module whose weights are pinned together around its forward and its backward."""

    def __init__(
        self, core: _core.Runtime, name: str, module: nn.Module, whole: bool, runtime: object
    ) -> None:
        self._core = core
        # The model's hooks keep the runtime alive, whether or not the user keeps it.
        self._runtime = runtime
        owners = module.named_modules(prefix=name) if whole else [(name, module)]
        slots = [(prefix, owner, key) for prefix, owner in owners for key in _keys(owner)]
        # Parameters are looked up at each call, since an assignment can replace them.
        self._slots = [(parameter_table(owner), key) for _, owner, key in slots]
        self._names = [f"{prefix}.{key}" if prefix else key for prefix, _, key in slots]
        self._pin_backward = type(module) is not nn.Embedding
        self._calls = _Calls()
        settle = None if name else self._settle
        self._handles = [
            module.register_forward_pre_hook(Hook(self._enter, settle), prepend=True),
            # Recomputation for a checkpoint ends with an exception once it has what it needs.
            module.register_forward_hook(Hook(self._leave), always_call=True),
        ]

    def _settle(self) -> None:
        """`torch.save` tells storages apart by address, so no update may move one halfway."""
        if not self._core.closed:
            self._core.quiesce("copying the model")

    def _enter(self, _inputs: object) -> None:
        calls = self._calls.open
        calls.append(None)
        found = [
            (owned.get(key), name)
            for (owned, key), name in zip(self._slots, self._names, strict=True)
        ]
        # `functional_call` lends a module other tensors, which stay the caller's.
        own = [(weight, name) for weight, name in found if isinstance(weight, nn.Parameter)]
        self._core.take_weights([weight for weight, _ in own], [name for _, name in own])
        calls[-1] = self._core.enter_unit([weight for weight, _ in found if weight is not None])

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
        for handle in self._handles:
            handle.remove()


class Reminder:
    """Warns once if the weights change between forwards again and again, until it is cancelled."""

    def __init__(self, model: nn.Module) -> None:
        self._weights = [weight for weight in model.parameters() if weight.requires_grad][-1:]
        self._versions: set[int] = set()
        self._handles = []
        if not isinstance(model, torch.jit.ScriptModule):
            self._handles.append(model.register_forward_pre_hook(Hook(self._check)))

    def _check(self, _inputs: object) -> None:
        self._versions.update(version_of(w) for w in self._weights if not w.is_inference())
        if len(self._versions) > 4:
            self.cancel()
            warnings.warn(
                "the model is being trained, but twinmem has no optimizer and no iteration has "
                "ended, so optimizer state stays on the device and nothing is fetched ahead. Call "
                "rt.manage_optimizer(optimizer), or use twinmem.managed_trainer",
                stacklevel=1,
            )

    def cancel(self) -> None:
        self._weights.clear()
        while self._handles:
            self._handles.pop().remove()


def structure_of(model: nn.Module) -> list[tuple[nn.Module, tuple[str, ...]]]:
    """What the units depend on."""
    return [(module, _keys(module)) for module in model.modules()]


def hook_units(core: _core.Runtime, model: nn.Module, runtime: object) -> list[Unit]:
    """A unit is a repeated block, or a module outside any that owns parameters, or the model."""
    units: list[Unit] = []
    seen: set[nn.Module] = set()

    def visit(name: str, module: nn.Module, repeated: bool) -> None:
        if module in seen or isinstance(module, torch.jit.ScriptModule):
            return
        seen.add(module)
        whole = repeated and not isinstance(module, _CONTAINERS)
        if module is model or next(module.parameters(recurse=whole), None) is not None:
            units.append(Unit(core, name, module, whole, runtime))
        if not whole:
            for key, child in module.named_children():
                visit(f"{name}.{key}" if name else key, child, isinstance(module, _CONTAINERS))

    visit("", model, False)
    return units
