"""Describes a tensor subclass as plain data, and builds it again with no pickle."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from twinmem._errors import InvalidArgumentError
from twinmem._leaves import follow_leaves
from twinmem._torch import internals

_VERSION = 1


def _name_of(kind: type) -> str:
    """Without the path inside its package, which changes from one release to the next."""
    return f"{kind.__module__.split('.')[0]} {kind.__qualname__}"


def _descendants(kind: type[torch.Tensor]) -> Iterator[type[torch.Tensor]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


def describe(wrapper: torch.Tensor) -> dict[str, Any]:
    inner, context = internals.flatten(wrapper)
    return {
        "version": _VERSION,
        "class": _name_of(type(wrapper)),
        "shape": list(wrapper.shape),
        "strides": list(wrapper.stride()),
        "context": context,
        "inner": inner,
    }


def build(described: dict[str, Any]) -> torch.Tensor:
    """A file chooses only among the tensor classes that the program has imported itself."""
    name = described["class"]
    if described["version"] != _VERSION:
        raise InvalidArgumentError(
            f"the checkpoint describes a {name} in version {described['version']}, but this "
            f"twinmem reads version {_VERSION}. Upgrade twinmem"
        )
    kind = next((each for each in _descendants(torch.Tensor) if _name_of(each) == name), None)
    if kind is None:
        raise InvalidArgumentError(f"the checkpoint has tensors of {name}. Import that class first")
    shape, strides = torch.Size(described["shape"]), tuple(described["strides"])
    made = internals.unflatten(kind, described["inner"], described["context"], shape, strides)
    follow_leaves([made])
    return made
