"""Everything that twinmem replaces in PyTorch's modules and objects. `close()` undoes it all."""

from __future__ import annotations

import functools
import os
import types
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch


class Patch:
    """Gives a module or an object another attribute, until `undo`."""

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._table = vars(owner)
        self._name = name
        self._value = value
        self._replaced = self._table.get(name)
        self._table[name] = value

    def undo(self) -> bool:
        """Returns False, and does nothing, if someone else has patched the attribute since."""
        if self._table.get(self._name) is not self._value:
            return False
        del self._table[self._name]
        if self._replaced is not None:
            self._table[self._name] = self._replaced
        return True


def patch_method(owner: object, name: str, function: Callable[..., Any]) -> Patch:
    """Replaces a method of one object. `function` takes that object first."""
    return Patch(owner, name, types.MethodType(function, owner))


class SwapCheck:
    """Has `torch.utils.swap_tensors` show both tensors to `check` first, until `remove`."""

    _active: ClassVar[weakref.WeakSet[SwapCheck]] = weakref.WeakSet()
    _patch: ClassVar[Patch | None] = None

    def __init__(self, check: Callable[[torch.Tensor], None]) -> None:
        self._check = check
        SwapCheck._active.add(self)
        if SwapCheck._patch is not None:
            return
        swap = torch.utils.swap_tensors

        @functools.wraps(swap)
        def swap_tensors(t1: torch.Tensor, t2: torch.Tensor) -> None:
            for each in SwapCheck._active:
                each._check(t1)
                each._check(t2)
            swap(t1, t2)

        SwapCheck._patch = Patch(torch.utils, "swap_tensors", swap_tensors)

    def remove(self) -> None:
        SwapCheck._active.discard(self)
        if not SwapCheck._active and SwapCheck._patch is not None and SwapCheck._patch.undo():
            SwapCheck._patch = None


# A forked child cannot ask the core.
os.register_at_fork(after_in_child=SwapCheck._active.clear)
