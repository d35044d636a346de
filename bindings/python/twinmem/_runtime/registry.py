"""The runtimes that are open, so that an optimizer can find the one that manages its weights."""

from __future__ import annotations

import weakref
from typing import Protocol

import torch
from torch import nn
from torch.optim import Optimizer


class OpenRuntime(Protocol):
    _model: nn.Module

    def manage_optimizer(self, optimizer: Optimizer) -> None: ...


open_runtimes: weakref.WeakSet[OpenRuntime] = weakref.WeakSet()


def runtime_of(tensor: torch.Tensor) -> OpenRuntime | None:
    """The open runtime that manages a Parameter, if there is one."""
    for runtime in open_runtimes:
        if any(weight is tensor for weight in runtime._model.parameters()):
            return runtime
    return None
