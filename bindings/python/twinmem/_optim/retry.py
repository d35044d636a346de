"""Lets a stock optimizer's step be called again after an error, with no weight stepped twice."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from twinmem import _core
from twinmem._leaves import leaves
from twinmem._torch import internals


class Before:
    """Some weights with their gradients and state, as they are before an update."""

    def __init__(self, optimizer: Optimizer, weights: list[torch.Tensor], copy: bool) -> None:
        """Without `copy`, it can only tell whether they have been written."""
        self._state = optimizer.state
        self._dicts = {w: dict(self._state[w]) if w in self._state else None for w in weights}
        self._tensors = [
            each
            for weight, own in self._dicts.items()
            for each in (weight, weight.grad, *(own or {}).values())
            if torch.is_tensor(each) and not each.is_inference()
        ]
        inside = {id(leaf): leaf for each in self._tensors for leaf in leaves(each)}.values()
        # A write to a wrapper raises its own version, and a write to a leaf that of the leaf.
        self._tensors = list({id(each): each for each in (*self._tensors, *inside)}.values())
        self._versions = list(map(internals.version_of, self._tensors))
        self._copies = None
        if copy:
            plain = (each for each in inside if not internals.dispatches(each))
            dense = (each for each in plain if each.layout == torch.strided and each.numel())
            self._copies = [(each, _core.copy_out(each)) for each in dense]

    def restore(self) -> bool:
        """Returns False, and does nothing, if the values are lost."""
        written = list(map(internals.version_of, self._tensors)) != self._versions
        if written and self._copies is None:
            return False
        for tensor, copy in self._copies or ():
            _core.copy_in(tensor, copy)
        for weight, own in self._dicts.items():
            if own is None:
                self._state.pop(weight, None)
            else:
                self._state[weight].clear()
                self._state[weight].update(own)
        return True


class Attempt:
    """How far a step has got. After an error it holds for as long as the gradients are the same."""

    def __init__(self, loss: Any = None) -> None:
        self.loss = loss
        self.stepped: set[torch.Tensor] = set()
        #: The group that it has reached, and what `ManagedStep` found out at the start of that.
        self.group = -1
        self.late_kinds: set[tuple[torch.device, torch.dtype]] = set()
        #: Some weights were left half updated.
        self.torn = False
        self._arrived = -1
        self._gradients: list[tuple[torch.Tensor, weakref.ref[torch.Tensor]]] = []

    def pause(self, core: _core.Runtime, optimizer: Optimizer) -> None:
        self._arrived = core.gradients_arrived
        self._gradients = [
            (weight, weakref.ref(weight.grad))
            for group in optimizer.param_groups
            for weight in group["params"]
            if weight.grad is not None
        ]

    def can_go_on(self, core: _core.Runtime) -> bool:
        return self._arrived == core.gradients_arrived and all(
            weight.grad is not None and weight.grad is gradient()
            for weight, gradient in self._gradients
        )
