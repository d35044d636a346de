"""Finds the tensors in what a caller gives."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import nn

from twinmem._leaves import leaves, module_leaves


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """The tensors in a nest of sequences, mappings and dataclasses."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, f.name, None) for f in dataclasses.fields(value)])


def tensors_to_use(given: torch.Tensor | nn.Module | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The plain tensors that an argument of `use` stands for."""
    if isinstance(given, nn.Module):
        return [leaf for _, leaf in module_leaves(given)[0]]
    tensors = tensors_in(given if isinstance(given, (torch.Tensor, dict)) else list(given))
    return [leaf for tensor in tensors for leaf in leaves(tensor)]
