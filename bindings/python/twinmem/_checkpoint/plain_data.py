"""Turns nests of plain values and tensors into JSON and back, so that nothing needs a pickle."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from twinmem import _core
from twinmem._checkpoint import wrappers
from twinmem._errors import InvalidArgumentError
from twinmem._leaves import check_plain, is_wrapper

Node = dict[str, Any]

_DTYPES = {name: each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}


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
        self.pieces.append(_core.Piece(self.section, [name], tensor))
        return {"tensor": name, "on_gpu": tensor.is_cuda}

    def fetch(self, node: Node) -> torch.Tensor:
        """A tensor that has its values once the pieces are read."""
        dtype, shape = self.types[node["tensor"]]
        tensor = torch.empty(shape, dtype=dtype, device=self.device if node["on_gpu"] else "cpu")
        self.store(node["tensor"], tensor)
        return tensor


def encode(value: Any, name: str, store: Callable[[str, torch.Tensor], Node]) -> Any:
    """Each JSON object in the result stands for one value. `store` makes those of tensors."""
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, torch.Tensor):
        if is_wrapper(value):
            return {"wrapper": _encode_wrapper(value, name, store)}
        check_plain(name, value, "which a checkpoint cannot hold. Save a plain tensor")
        return store(name, value)
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, numbers.Integral):
        return int(value) if -(2**63) <= int(value) < 2**63 else {"int": str(value)}
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else {"float": str(float(value))}
    if isinstance(value, (list, tuple)):
        items = [encode(item, f"{name}.{i}", store) for i, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, Mapping):
        pairs = [
            [encode(key, f"{name} key {i}", store), encode(item, f"{name}.{key}", store)]
            for i, (key, item) in enumerate(value.items())
        ]
        # MultiStepLR keeps its milestones in one.
        return {"dict": pairs, "counter": True} if isinstance(value, Counter) else {"dict": pairs}
    raise InvalidArgumentError(
        f"cannot save {name}, of type {type(value).__name__}: a checkpoint holds tensors, numbers, "
        "strings, and lists, tuples and dicts of these"
    )


def _encode_wrapper(
    wrapper: torch.Tensor, name: str, store: Callable[[str, torch.Tensor], Node]
) -> Node:
    """Its leaves are stored as "name.scale" and so on."""
    own = f"{name} ({type(wrapper).__name__})"
    return {
        key: encode(value, name if key == "inner" else f"the {key} of {own}", store)
        for key, value in wrappers.describe(wrapper).items()
    }


def decode(node: Any, fetch: Callable[[Node], torch.Tensor]) -> Any:
    if isinstance(node, list):
        return [decode(item, fetch) for item in node]
    if not isinstance(node, dict):
        return node
    if "int" in node:
        return int(node["int"])
    if "float" in node:
        return float(node["float"])
    if "dtype" in node:
        return _DTYPES[node["dtype"]]
    if "wrapper" in node:
        return wrappers.build({key: decode(item, fetch) for key, item in node["wrapper"].items()})
    if "tuple" in node:
        return tuple(decode(item, fetch) for item in node["tuple"])
    if "dict" in node:
        items = {decode(key, fetch): decode(item, fetch) for key, item in node["dict"]}
        return Counter(items) if node.get("counter") else items
    return fetch(node)
