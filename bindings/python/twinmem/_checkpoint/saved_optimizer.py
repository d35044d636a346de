"""What Python knows of an optimizer in a checkpoint.

The core saves the kind and the weights of each group, and the state that it keeps for twinmem's own
optimizers. This adds the groups' settings and the state that lives in Python's dicts.
"""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from twinmem import _core
from twinmem._checkpoint.plain_data import Node, Shelf, decode, encode
from twinmem._errors import InvalidArgumentError
from twinmem._leaves import follow_leaves, leaves, named_leaves
from twinmem._optim.deferred import DeferredOptimizer, restorable
from twinmem._optim.late_weights import just_loaded
from twinmem._torch import internals

_MOMENTS = ("exp_avg", "exp_avg_sq")


def _entry(
    optimizer: Optimizer, role: str, index: int, settings: list[Node]
) -> _core.OptimizerEntry:
    kind = type(optimizer)
    groups = [
        (group["params"], json.dumps(own))
        for group, own in zip(optimizer.param_groups, settings, strict=True)
    ]
    updates = None
    if isinstance(optimizer, DeferredOptimizer):
        optimizer._take_in(optimizer.param_groups)
        updates = optimizer._core
    name = f"{kind.__module__.split('.')[0]} {kind.__name__}"
    return _core.OptimizerEntry(role, index, name, groups, updates)


def _python_state(optimizer: Optimizer) -> Mapping[Any, Any]:
    if isinstance(optimizer, DeferredOptimizer):
        return optimizer._state.user_state()
    return optimizer.state


def _named_weights(optimizer: Optimizer, names: list[list[str]]) -> dict[torch.Tensor, str]:
    return {
        weight: name
        for group, own in zip(optimizer.param_groups, names, strict=True)
        for weight, name in zip(group["params"], own, strict=True)
    }


def add_optimizer(
    draft: _core.Draft, optimizer: Optimizer, role: str, index: int, device: torch.device
) -> None:
    """Puts this rank's part of an optimizer into a checkpoint."""
    shelf = Shelf(f"{role}{index}", device)
    states = _python_state(optimizer)
    settings = [
        dict(_encode_settings(group, number, shelf)) if draft.rank == 0 else {}
        for number, group in enumerate(optimizer.param_groups)
    ]
    entry = _entry(optimizer, role, index, settings)
    described: Node = {"state": {}}
    for weight, name in _named_weights(optimizer, draft.add_optimizer(entry)).items():
        for key, value in states.get(weight, {}).items():
            full = f"{name}.{key}"
            plain = torch.is_tensor(value) and not internals.dispatches(value)
            per_element = plain and value.shape == weight.shape and key != "step"
            if per_element:
                shelf.pieces.append(_core.Piece(shelf.section, [full], value, follows=weight))
            if draft.describes(weight):
                node = {"per_element": full} if per_element else encode(value, full, shelf.store)
                described["state"].setdefault(name, []).append(
                    [encode(key, full, shelf.store), node]
                )
    if draft.rank == 0:
        described |= _encode_shared_state(states, shelf)
    draft.describe(entry.pointer, json.dumps(described))
    for piece in shelf.pieces:
        draft.add(piece)


def _encode_settings(group: dict[str, Any], number: int, shelf: Shelf) -> Iterator[tuple[str, Any]]:
    for key in (key for key in group if key not in ("params", "param_names")):
        # A setting that is no plain data, such as a function, stays as it is constructed.
        with contextlib.suppress(InvalidArgumentError):
            yield key, encode(group[key], f"group {number}.{key}", shelf.store)


def _encode_shared_state(states: Mapping[Any, Any], shelf: Shelf) -> Node:
    """The entries that belong to no weight. One that is no plain data stays as it is."""
    pairs: list[Any] = []
    unsaved: list[str] = []
    for key, value in states.items():
        try:
            if not torch.is_tensor(key):
                pairs.append(encode([key, value], f"state[{key!r}]", shelf.store))
        except InvalidArgumentError as error:
            warnings.warn(f"a part of the optimizer's state is left out: {error}", stacklevel=1)
            unsaved.append(repr(key))
    return {"shared_state": pairs, "unsaved": unsaved}


class RestoredOptimizer:
    """Making it checks that `saved` fits the optimizer. The restoration then does the rest."""

    def __init__(
        self,
        restoration: _core.Restoration,
        core: _core.Runtime,
        optimizer: Optimizer,
        role: str,
        index: int,
        saved: Node,
    ) -> None:
        self._restoration, self._core, self._optimizer = restoration, core, optimizer
        section = f"{role}{index}"
        shelf = Shelf(section, core.device.torch_device, restoration.reader.types(section))
        self._shelf = shelf
        self._present = _python_state(optimizer)
        entry = _entry(optimizer, role, index, [{} for _ in optimizer.param_groups])
        names, settings, converted_steps = restoration.add_optimizer(entry)
        self._settings = [
            {key: decode(node, shelf.fetch) for key, node in restorable(json.loads(group)).items()}
            for group in settings
        ]
        self._states: dict[Any, Any] = dict(decode(saved.get("shared_state", []), shelf.fetch))
        for key, value in self._present.items():
            if not torch.is_tensor(key) and repr(key) in saved.get("unsaved", ()):
                self._states[key] = value
        #: The tensors of a weight's size, with the stored names of their leaves. Until `_reserve`
        #: they have no memory.
        self._large: list[tuple[torch.Tensor, Any, list[str]]] = []
        #: The weights whose moments the core converts from those of one of twinmem's optimizers.
        self._converted: list[torch.Tensor] = []
        if converted_steps is not None:
            self._plan_conversion(names, converted_steps)
        else:
            for weight, name in _named_weights(optimizer, names).items():
                for key, node in saved["state"].get(name, ()):
                    self._plan(weight, name, decode(key, shelf.fetch), node)
        restoration.add(shelf.pieces)
        restoration.check(self._large_pieces())
        restoration.on_reserve(self._reserve)
        restoration.on_finish(self._finish)

    def _plan(self, weight: torch.Tensor, name: str, key: Any, node: Any) -> None:
        optimizer = self._optimizer
        if isinstance(optimizer, DeferredOptimizer) and optimizer._state.is_core_key(key):
            return
        if isinstance(node, dict) and "per_element" in node:
            dtype = self._shelf.types[node["per_element"]][0]
            like = torch.empty(weight.shape, device="meta")
            like = like if internals.dispatches(weight) else weight
            value = torch.empty_like(like, dtype=dtype, device="meta")
            self._large.append((weight, key, [f"{name}.{key}"]))
        elif isinstance(node, dict) and "wrapper" in node:
            names: dict[torch.Tensor, str] = {}

            def without_memory(leaf: Node) -> torch.Tensor:
                dtype, shape = self._shelf.types[leaf["tensor"]]
                made = torch.empty(shape, dtype=dtype, device="meta")
                names[made] = leaf["tensor"]
                return made

            value = decode(node, without_memory)
            self._large.append((weight, key, [names[leaf] for leaf in leaves(value)]))
        else:
            value = decode(node, self._shelf.fetch)
        self._states.setdefault(weight, {})[key] = value

    def _plan_conversion(self, names: list[list[str]], steps: Mapping[str, int]) -> None:
        """Lays the state out as PyTorch's Adam would."""
        for group, own in zip(self._optimizer.param_groups, names, strict=True):
            if group["amsgrad"]:
                raise InvalidArgumentError("the checkpoint has no state for amsgrad")
            for weight, name in zip(group["params"], own, strict=True):
                if name in steps:
                    device = weight.device if group["fused"] or group["capturable"] else "cpu"
                    count = torch.tensor(steps[name], dtype=torch.float32, device=device)
                    moments = {key: torch.empty_like(weight, device="meta") for key in _MOMENTS}
                    self._states[weight] = {"step": count} | moments
                    self._converted.append(weight)

    def _large_pieces(self) -> list[_core.Piece]:
        return [
            _core.Piece(self._shelf.section, [name], leaf, follows=weight)
            for weight, key, names in self._large
            for name, leaf in zip(names, leaves(self._states[weight][key]), strict=True)
        ]

    def _reserve(self) -> None:
        for weight, key, _ in self._large:
            self._find_memory(weight, key)
        self._restoration.add(self._large_pieces())
        for weight in self._converted:
            first, second = (self._find_memory(weight, key) for key in _MOMENTS)
            self._restoration.add_moments(weight, first, second)

    def _find_memory(self, weight: torch.Tensor, key: Any) -> torch.Tensor:
        """What the optimizer has, or else new memory on the host."""
        state = self._states[weight]
        present = self._present.get(weight, {}).get(key)
        if torch.is_tensor(present) and _same_type(present, state[key]):
            state[key] = present
        else:
            first = leaves(weight)[0]
            for name, leaf in named_leaves(str(key), state[key]):
                if self._core.holds(first) and weight.dim() > 0:
                    self._core.place_state(first, name, leaf)
                else:
                    _core.assign_data(leaf, torch.empty_like(leaf, device=weight.device))
            follow_leaves([state[key]])
        found: torch.Tensor = state[key]
        return found

    def _finish(self) -> None:
        optimizer = self._optimizer
        for group, settings in zip(optimizer.param_groups, self._settings, strict=True):
            group.update(settings)
        if isinstance(optimizer, DeferredOptimizer):
            optimizer._state.set_user_state(self._states)
            just_loaded.leave(optimizer._core)
        else:
            optimizer.state.clear()
            optimizer.state.update(self._states)


def _same_type(first: torch.Tensor, second: torch.Tensor) -> bool:
    def types(tensor: torch.Tensor) -> list[tuple[type, torch.Size, torch.dtype]]:
        return [(type(each), each.shape, each.dtype) for each in (tensor, *leaves(tensor))]

    return types(first) == types(second)
