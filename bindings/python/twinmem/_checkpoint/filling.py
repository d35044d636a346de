"""Gives a model its values once it is managed, so that it never has to exist whole."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator

import torch
from torch import nn

from twinmem import _core
from twinmem._checkpoint.parts import MODEL, Part, match, model_parts, some_of
from twinmem._errors import InvalidArgumentError
from twinmem._leaves import module_leaves
from twinmem._traces import PathLike

Initialiser = Callable[[nn.Module], object]

# What an integer tensor holds until an initialiser writes it. Floating-point ones hold NaN.
_UNSET = 0x5B


class Filler:
    """Checks what it can before the model is taken. `fill` does the rest."""

    def __init__(self, model: nn.Module, weights: PathLike | None, init: Initialiser | bool):
        if not isinstance(init, bool) and not callable(init):
            raise InvalidArgumentError(f"init must be True or a function, not {init!r}")
        self._model = model
        self._init = None if isinstance(init, bool) else init
        own, buffers = module_leaves(model)
        self._unset = {tensor: name for name, tensor in own + buffers if tensor.is_meta}
        self._reader = None if weights is None else open_reader(weights)
        self._found: list[Part] = []
        # No initialiser may touch a tensor that came with values, unless the files replace them.
        self._kept = {tensor for _, tensor in own if not tensor.is_meta}
        if self._reader is None:
            if self._unset and not init:
                raise InvalidArgumentError(
                    f"{next(iter(self._unset.values()))} is on the meta device, so it has no "
                    "values. Pass weights= with safetensors files, or init=True"
                )
            return
        parts = model_parts(model)
        found, missing = match(model, parts, self._reader, weights, new_allowed=bool(init))
        lacking = [p.names[0] for p in missing if not (init and found and p.owner.is_meta)]
        if lacking:
            unused = self._reader.types(MODEL).keys() - {n for part in found for n in part.names}
            others = (
                f", and has {some_of(sorted(unused))}. If these are the same under other names, "
                "load the model on the CPU"
            )
            raise InvalidArgumentError(
                f"{weights} lacks {some_of(lacking)}{others if unused else ''}. For tensors that "
                "are meant to be new, build the model on the meta device and add init=True"
            )
        self._found = found
        self._reader.check([part.piece() for part in found], convert=True)
        self._reader.check_index()
        for tensor in {part.owner for part in parts} - {part.owner for part in missing}:
            self._unset.pop(tensor, None)
            self._kept.discard(tensor)

    def fill(self) -> None:
        if self._unset:
            self._initialise()
        if self._reader is not None:
            self._reader.read_or_refer([part.piece() for part in self._found])

    def _initialise(self) -> None:
        for tensor in self._unset:
            _mark_unset(tensor)
        with torch.no_grad():
            self._visit(self._model, None, set())
        # An initialiser may have put other tensors in the places of ours.
        present = set(_tensors(self._model))
        left = [name for t, name in self._unset.items() if t in present and _is_unset(t)]
        if left:
            raise InvalidArgumentError(
                f"nothing gave values to {some_of(left)}. Pass init= a function that does, which "
                "is called with each module, or build these tensors on the CPU"
            )

    def _visit(
        self, module: nn.Module, inherited: Initialiser | None, seen: set[nn.Module]
    ) -> None:
        """Children come first, as in `Module.apply`, so that a parent can overrule them."""
        if module in seen or not any(tensor in self._unset for tensor in _tensors(module)):
            return
        seen.add(module)
        # A transformers model has one method for all its modules.
        inherited = getattr(module, "_init_weights", inherited)
        for child in module.children():
            self._visit(child, inherited, seen)
        if any(weight in self._kept for _, weight in module_leaves(module)[0]):
            return
        if (initialise := self._init or inherited) is not None:
            initialise(module)
        elif reset := getattr(
            module, "reset_parameters", getattr(module, "_reset_parameters", None)
        ):
            reset()


def open_reader(path: PathLike) -> _core.CheckpointReader:
    return _core.CheckpointReader(checked_path(path))


def checked_path(path: object) -> str:
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise InvalidArgumentError(f"expected a path, not {path!r}")
    return os.path.expanduser(path)


def _tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    return (leaf for named in module_leaves(module) for _, leaf in named)


def _as_marked(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.detach()
    if values.is_complex():
        return torch.view_as_real(values)
    return values.view(torch.uint8) if values.element_size() == 1 else values


def _mark_unset(tensor: torch.Tensor) -> None:
    values = _as_marked(tensor)
    values.fill_(math.nan if values.is_floating_point() else _UNSET)


def _is_unset(tensor: torch.Tensor) -> bool:
    values = _as_marked(tensor)
    if values.numel() == 0:
        return False
    if values.is_floating_point():
        return bool(values.max().isnan())
    return bool(values.min() == _UNSET and values.max() == _UNSET)
