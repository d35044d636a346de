"""One optimizer in a checkpoint. Its state is keyed by the names of the weights."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from typing import Any

import torch
from torch.optim import Optimizer

from twinmem import _core
from twinmem._checkpoint.parts import Part, some_of
from twinmem._checkpoint.plain_data import Node, decode, encode
from twinmem._errors import InvalidArgumentError
from twinmem._optim.state import CORE_KEYS


@dataclasses.dataclass
class Shelf:
    """Keeps the loose tensors of one section, and the pieces to write or read them."""

    section: str
    device: torch.device
    types: dict[str, tuple[torch.dtype, list[int]]] = dataclasses.field(default_factory=dict)
    pieces: list[_core.Piece] = dataclasses.field(default_factory=list)
    _taken: set[str] = dataclasses.field(default_factory=set)

    def store(self, name: str, tensor: torch.Tensor) -> Node:
        # The keys 1 and "1" give one name.
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        self.pieces.append(_core.Piece(self.section, [name], tensor, tensor.shape))
        return {"tensor": name, "on_gpu": tensor.is_cuda}

    def fetch(self, node: Node) -> torch.Tensor:
        """A tensor that has its values once the pieces are read."""
        dtype, shape = self.types[node["tensor"]]
        tensor = torch.empty(shape, dtype=dtype, device=self.device if node["on_gpu"] else "cpu")
        self.store(node["tensor"], tensor)
        return tensor


class SavedOptimizer:
    def __init__(self, optimizer: Optimizer, parts: list[Part], shelf: Shelf) -> None:
        self._optimizer = optimizer
        self._shelf = shelf
        kind = type(optimizer)
        self._kind = f"{kind.__module__.split('.')[0]} {kind.__name__}"
        owned: dict[torch.Tensor, list[Part]] = {}
        for part in parts:
            owned.setdefault(part.owner, []).append(part)
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        self._outsiders = [
            Part((f"parameter {i} outside the model",), weight, tuple(weight.shape))
            for i, weight in enumerate(weight for weight in weights if weight not in owned)
        ]
        owned |= {part.owner: [part] for part in self._outsiders}
        self._parts = {weight: owned[weight] for weight in weights}
        self._groups: list[dict[str, Any]] = []
        self._state: dict[torch.Tensor, dict[Any, Any]] = {}
        self._shared_state: dict[Any, Any] = {}
        self._saved: Node = {}
        self._large: list[tuple[torch.Tensor, Any]] = []

    def _names(self, group: dict[str, Any]) -> list[str]:
        return [part.names[0] for weight in group["params"] for part in self._parts[weight]]

    def describe(self, rank: int) -> Node:
        """This rank's share of the description. The tensors go on the shelf."""
        shelf, optimizer = self._shelf, self._optimizer
        state = {}
        for weight, parts in self._parts.items():
            own = optimizer.state.get(weight)
            for part in (part for part in parts if own and part.is_written_by(rank)):
                nodes = [self._describe_value(part, *item) for item in (own or {}).items()]
                if part.begin == 0:
                    state[part.names[0]] = nodes
        if rank != 0:
            return {"state": state}
        shelf.pieces += [part.piece(shelf.section) for part in self._outsiders]
        groups = []
        for index, group in enumerate(optimizer.param_groups):
            options = {}
            for key in (key for key in group if key not in ("params", "param_names")):
                # An option that is no plain data, such as a function, stays as it is constructed.
                with contextlib.suppress(InvalidArgumentError):
                    options[key] = encode(group[key], f"group {index}.{key}", shelf.store)
            groups.append({"weights": self._names(group), "options": options})
        extra: Node = getattr(optimizer, "_twinmem_checkpoint_extra", dict)()
        whole = {"kind": self._kind, "groups": groups, "state": state, "extra": extra}
        return whole | self._describe_shared_state()

    def _describe_shared_state(self) -> Node:
        """The entries that belong to no weight. One that is no plain data stays as it is."""
        pairs: list[Any] = []
        unsaved: list[str] = []
        for key, value in self._optimizer.state.items():
            try:
                if not torch.is_tensor(key):
                    pairs.append(encode([key, value], f"state[{key!r}]", self._shelf.store))
            except InvalidArgumentError as error:
                warnings.warn(f"a part of the optimizer's state is left out: {error}", stacklevel=1)
                unsaved.append(repr(key))
        return {"shared_state": pairs, "unsaved": unsaved}

    def _describe_value(self, part: Part, key: Any, value: Any) -> list[Any]:
        name = f"{part.names[0]}.{key}"
        node = None
        if torch.is_tensor(value) and value.shape == part.owner.shape and key != "step":
            self._shelf.pieces.append(part.piece(self._shelf.section, f".{key}", value))
            node = {"per_element": name}
        elif part.begin == 0:
            node = encode(value, name, self._shelf.store)
        return [encode(key, name, self._shelf.store), node]

    def check(self, saved: Node, reader: _core.CheckpointReader) -> None:
        """Raises unless `saved` fits the optimizer and is whole. It changes nothing."""
        way_out = "Build it as it was, or pass optimizers=False to load the weights alone"
        if saved["kind"] != self._kind:
            raise InvalidArgumentError(
                f"the checkpoint is of a {saved['kind']}, not a {self._kind}. {way_out}"
            )
        self._saved = saved
        by_weights = {frozenset(group["weights"]): group for group in saved["groups"]}
        for index, group in enumerate(self._optimizer.param_groups):
            names = frozenset(self._names(group))
            if names not in by_weights or len(saved["groups"]) != len(self._optimizer.param_groups):
                nearest = min((names ^ other for other in by_weights), key=len)
                raise InvalidArgumentError(
                    f"the optimizer's parameter groups are not those of the checkpoint: group "
                    f"{index} differs in {some_of(sorted(nearest)) or 'nothing'}. {way_out}"
                )
            options = by_weights[names]["options"]
            self._groups.append({k: decode(v, self._shelf.fetch) for k, v in options.items()})
        self._shelf.pieces += [part.piece(self._shelf.section) for part in self._outsiders]
        self._shared_state = dict(decode(saved.get("shared_state", []), self._shelf.fetch))
        for key, value in self._optimizer.state.items():
            if not torch.is_tensor(key) and repr(key) in saved.get("unsaved", ()):
                self._shared_state[key] = value
        planned = self._plan_state()
        reader.check(self._shelf.pieces + planned, convert=False)

    def _plan_state(self) -> list[_core.Piece]:
        """Lays the state out, with the large tensors on the meta device."""
        for weight, parts in self._parts.items():
            for key, node in self._saved["state"].get(parts[0].names[0], ()):
                if isinstance(node, dict) and "per_element" in node:
                    dtype = self._shelf.types[node["per_element"]][0]
                    value = torch.empty_like(weight, dtype=dtype, device="meta")
                else:
                    value = decode(node, self._shelf.fetch)
                self._state.setdefault(weight, {})[decode(key, self._shelf.fetch)] = value
        self._large = [
            (weight, key)
            for weight, own in self._state.items()
            for key, value in own.items()
            if torch.is_tensor(value) and value.is_meta
        ]
        return self._large_pieces()

    def _large_pieces(self) -> list[_core.Piece]:
        return [
            part.piece(self._shelf.section, f".{key}", self._state[weight][key])
            for weight, key in self._large
            for part in self._parts[weight]
        ]

    def reserve(self, core: _core.Runtime) -> None:
        """Finds memory for the state: what the optimizer has, or else new memory on the host."""
        optimizer = self._optimizer
        prepare = getattr(optimizer, "_twinmem_prepare_state", None)
        if prepare is not None:
            prepare(list(self._state))
        for weight, key in self._large:
            wanted = self._state[weight][key]
            present = optimizer.state.get(weight, {}).get(key)
            if torch.is_tensor(present) and _same_type(present, wanted):
                self._state[weight][key] = present
            elif prepare is not None and key in CORE_KEYS:
                raise InvalidArgumentError(
                    f"the optimizer keeps no {wanted.dtype} {key} for "
                    f"{self._parts[weight][0].names[0]}. Build it as it was when it was saved"
                )
            elif core.holds(weight) and weight.dim() > 0:
                core.place_state(weight, str(key), wanted)
            else:
                self._state[weight][key] = torch.empty_like(wanted, device=weight.device)

    def read(self, reader: _core.CheckpointReader) -> None:
        optimizer = self._optimizer
        reader.read(self._shelf.pieces + self._large_pieces())
        for group, options in zip(optimizer.param_groups, self._groups, strict=True):
            group.update(options)
        optimizer.state.clear()
        optimizer.state.update(self._state | self._shared_state)
        if hasattr(optimizer, "_twinmem_restore_extra"):
            optimizer._twinmem_restore_extra(self._saved["extra"])


def _same_type(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype
