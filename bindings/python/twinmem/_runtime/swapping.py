"""Refuses `torch.utils.swap_tensors` on a managed tensor before anything has changed.

PyTorch refuses it too, for the core's weak reference, but only after it has swapped the classes
and the attributes of the two objects.
"""

from __future__ import annotations

import functools
import weakref

import torch
from torch import nn

from twinmem import _core
from twinmem._errors import StateError
from twinmem._torch.patches import SwapCheck


class SwapGuard:
    """Guards the tensors of one runtime, until it is removed or dropped."""

    def __init__(self, core: _core.Runtime, model: nn.Module) -> None:
        self._check = SwapCheck(functools.partial(_refuse_managed, core))
        self.follow(model)

    def follow(self, model: nn.Module) -> None:
        # A caller that imported the function before it was wrapped is stopped by these.
        self._references = [weakref.ref(weight) for weight in model.parameters()]

    def remove(self) -> None:
        self._references.clear()
        self._check.remove()


def _refuse_managed(core: _core.Runtime, tensor: torch.Tensor) -> None:
    if name := core.taken_as(tensor):
        raise StateError(
            f"swap_tensors cannot replace {name} while twinmem manages it. Assign its "
            ".data, or close the runtime first. Modules swap their weights only after "
            "torch.__future__.set_swap_module_params_on_conversion(True)"
        )
