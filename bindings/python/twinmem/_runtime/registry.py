"""The runtimes that are open, so that an optimizer can find the one that manages its weights."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Protocol

import torch
from torch.optim import Optimizer

from twinmem._members import Members


class OpenRuntime(Protocol):
    _members: Members

    def manage_optimizer(self, optimizer: Optimizer) -> None: ...


open_runtimes: weakref.WeakSet[OpenRuntime] = weakref.WeakSet()


def runtime_of(tensors: Iterable[torch.Tensor]) -> OpenRuntime | None:
    """An open runtime that manages one of these Parameters, if there is one."""
    wanted = set(map(id, tensors))
    for runtime in list(open_runtimes):
        if any(id(weight) in wanted for weight in runtime._members.parameters()):
            return runtime
    return None
