"""Gives a model its values once it is managed, so that it never has to exist whole."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

from twinmem import _core
from twinmem._checkpoint.adapters import Adapters
from twinmem._checkpoint.parts import MODEL, Part, match, model_parts, some_of
from twinmem._errors import InvalidArgumentError
from twinmem._leaves import module_leaves
from twinmem._torch import dtensors
from twinmem._traces import PathLike

Initialiser = Callable[[nn.Module], object]

# What an integer tensor holds until an initialiser writes it. Floating-point ones hold NaN.
_UNSET = 0x5B


class Filler:
    """Checks what it can before the model is taken. `fill` does the rest."""

    def __init__(
        self,
        model: nn.Module,
        weights: PathLike | None,
        init: Initialiser | bool,
        sharded: bool = False,
    ):
        """`sharded` says that twinmem is going to shard the weights."""
        if not isinstance(init, bool) and not callable(init):
            raise InvalidArgumentError(f"init must be True or a function, not {init!r}")
        self._model = model
        self._adapters = Adapters(model)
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
            self._check_adapters(self._unset.values())
            return
        shared_out = {tensor for _, tensor in own if sharded}
        parts = [
            dataclasses.replace(part, sharded=True) if part.owner in shared_out else part
            for part in model_parts(model)
        ]
        found, missing = match(model, parts, self._reader, weights, new_allowed=bool(init))
        self._check_adapters(part.names[0] for part in missing)
        lacking = [p.names[0] for p in missing if not (found and self._may_be_new(p, bool(init)))]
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
        self._reader.check([_whole_piece(part) for part in found], convert=True)
        self._reader.check_index()
        for tensor in {part.owner for part in parts} - {part.owner for part in missing}:
            self._unset.pop(tensor, None)
            self._kept.discard(tensor)

    def _check_adapters(self, new_names: Iterable[str]) -> None:
        for name in new_names if self._init is None else ():
            self._adapters.check_can_start(name)

    def _may_be_new(self, part: Part, init: bool) -> bool:
        return init if part.owner.is_meta else self._adapters.is_plain_lora(part.names[0])

    def fill(self, core: _core.Runtime) -> None:
        self.initialise()
        self.read(core)

    def read(
        self, core: _core.Runtime, share_begin: Callable[[torch.Tensor], int] | None = None
    ) -> None:
        """With `share_begin`, the weights that twinmem shards must show their shares."""
        if self._reader is None:
            core.check_room_beside_files()
            return
        pieces, blocks = [], []
        for part in self._found:
            if not part.sharded:
                pieces.append(part.piece())
            elif share_begin is not None:
                pieces.append(part.piece().as_range(part.shape, share_begin(part.owner)))
            elif part.owner.numel() > 0 and part.owner.shape[1:] == part.shape[1:]:
                pieces.append(_rows_piece(part, part.owner))
            elif part.owner.numel() > 0:
                blocks.append(part)
        self._reader.read_or_refer(pieces, core)
        for part in blocks:
            _read_block(self._reader, part)

    def initialise(self) -> None:
        if not self._unset:
            return
        for tensor in self._unset:
            _mark_unset(tensor)
        with torch.no_grad():
            self._visit(self._model, None, set())
            self._adapters.initialise(self._unset)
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


def _whole_piece(part: Part) -> _core.Piece:
    if not part.sharded:
        return part.piece()
    like = torch.empty(part.shape, dtype=part.owner.dtype, device="meta")
    return _core.Piece(MODEL, list(part.names), like)


def _rows_piece(part: Part, rows: torch.Tensor) -> _core.Piece:
    """The rows that a DTensor's local tensor lies in."""
    offsets = dtensors.offsets_of(part.whole)
    begin = offsets[0] * math.prod(part.shape[1:]) if offsets else 0
    return _core.Piece(MODEL, list(part.names), rows).as_range(part.shape, begin)


def _read_block(reader: _core.CheckpointReader, part: Part) -> None:
    """Fills a DTensor's local tensor that has only a part of each of its rows."""
    local, offsets = part.owner, dtensors.offsets_of(part.whole)
    rows = torch.empty(local.shape[0], *part.shape[1:], dtype=local.dtype, device="cpu")
    reader.read([_rows_piece(part, rows)])
    for dim in range(1, local.dim()):
        rows = rows.narrow(dim, offsets[dim], local.shape[dim])
    _core.copy_in(local, rows.contiguous())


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
