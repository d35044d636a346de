"""Refuses `torch.utils.swap_tensors` on a managed tensor before anything has changed.

PyTorch refuses it too, for the core's weak reference, but only after it has swapped the classes
and the attributes of the two objects.
"""

from __future__ import annotations

import functools
import os
import weakref

import torch
from torch import nn

from twinmem import _core
from twinmem._errors import StateError

_guards: weakref.WeakSet[SwapGuard] = weakref.WeakSet()
# A forked child cannot ask the core.
os.register_at_fork(after_in_child=_guards.clear)


class SwapGuard:
    """Guards the tensors of one runtime for as long as it lives."""

    def __init__(self, core: _core.Runtime, model: nn.Module) -> None:
        self.core = core
        # A caller that imported the function before it was wrapped is stopped by these.
        self._references = [weakref.ref(weight) for weight in model.parameters()]
        _guards.add(self)
        _wrap_swap()


@functools.cache
def _wrap_swap() -> None:
    swap = torch.utils.swap_tensors

    @functools.wraps(swap)
    def swap_tensors(t1: torch.Tensor, t2: torch.Tensor) -> None:
        for guard in _guards:
            if name := guard.core.taken_as(t1) or guard.core.taken_as(t2):
                raise StateError(
                    f"swap_tensors cannot replace {name} while twinmem manages it. Assign its "
                    ".data, or close the runtime first. Modules swap their weights only after "
                    "torch.__future__.set_swap_module_params_on_conversion(True)"
                )
        swap(t1, t2)

    torch.utils.swap_tensors = swap_tensors
