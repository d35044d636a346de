"""Finds the tensors in what a caller gives."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import nn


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
    """The tensors that an argument of `use` stands for."""
    if isinstance(given, nn.Module):
        given = given.parameters()
    return list(tensors_in(given if isinstance(given, (torch.Tensor, dict)) else list(given)))
