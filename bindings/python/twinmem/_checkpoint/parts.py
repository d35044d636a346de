"""The names of a model's tensors in a checkpoint, or in another program's files."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Collection, Iterable, Iterator

import torch
from torch import nn

from twinmem import _core
from twinmem._checkpoint.stored_layout import StoredLayout
from twinmem._errors import InvalidArgumentError
from twinmem._torch import internals

MODEL = "model"


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """What one stored tensor of this `shape` is in the model: `owner`, or a window into that."""

    names: tuple[str, ...]
    owner: torch.Tensor
    shape: tuple[int, ...]
    #: Whether `owner` holds only this rank's share. The core knows which elements those are.
    sharded: bool = False
    #: A view on the meta device, whose strides and offset cut the owner.
    window: torch.Tensor | None = None

    def piece(self) -> _core.Piece:
        owner, window = self.owner, self.window
        if window is None:
            return _core.Piece(MODEL, list(self.names), owner, follows=owner)
        if not owner.is_contiguous():
            raise InvalidArgumentError(
                f"{self.names[0]} is a part of a weight that is not contiguous"
            )
        offset = int(owner.storage_offset() + window.storage_offset())
        values = owner.detach().as_strided(window.shape, window.stride(), offset)
        return _core.Piece(MODEL, list(self.names), values)


def saved_name(module_name: str, key: str) -> str:
    """A name is the same whether or not `torch.compile` or checkpointing has wrapped a module."""
    wrappers = ("", "_orig_mod", "_checkpoint_wrapped_module")
    return ".".join([*(word for word in module_name.split(".") if word not in wrappers), key])


def model_parts(model: nn.Module) -> list[Part]:
    """The weights and the persistent buffers."""
    found: dict[int, tuple[torch.Tensor, list[str]]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        skipped = internals.non_persistent_buffers(module)
        weights, buffers = internals.parameter_table(module), internals.buffer_table(module)
        for key, tensor in (*weights.items(), *buffers.items()):
            if tensor is not None and key not in skipped:
                found.setdefault(id(tensor), (tensor, []))[1].append(saved_name(prefix, key))
    return [Part(tuple(names), tensor, tuple(tensor.shape)) for tensor, names in found.values()]


def stateful_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules that have extra state, each with the name of that."""
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            yield saved_name(name, "_extra_state"), module


def some_of(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "")


def match(
    model: nn.Module,
    parts: list[Part],
    reader: _core.CheckpointReader,
    path: object,
    new_allowed: bool = False,
) -> tuple[list[Part], list[Part]]:
    """The parts that are stored, under their stored names, and those that are not."""
    stored = reader.types(MODEL).keys()
    if not reader.is_checkpoint:
        parts = _as_stored(model, parts, stored)
    found = [part for part in parts if any(name in stored for name in part.names)]
    # Different Parameters can be one memory, of which savers keep one name.
    filled = {_memory(part.owner) for part in found if not part.sharded} | set(found)
    missing = [part for part in parts if not {part, _memory(part.owner)} & filled]
    unused = sorted(stored - {name for part in parts for name in part.names})
    if unused and (new_allowed or not missing):
        message = f"{path} has tensors that the model lacks: {some_of(unused)}"
        if missing:
            message += f". These start anew: {some_of(part.names[0] for part in missing)}"
        if reader.is_checkpoint and not missing:
            raise InvalidArgumentError(f"{message}. Build the model as it was when it was saved")
        warnings.warn(message, stacklevel=4)
    return found, missing


def _memory(tensor: torch.Tensor) -> object:
    return internals.storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def _as_stored(model: nn.Module, parts: list[Part], stored: Collection[str]) -> list[Part]:
    """The parts as another program's files have them."""
    tensors = {
        name: torch.empty(part.shape, dtype=part.owner.dtype, device="meta")
        for part in parts
        for name in part.names
    }
    layout = StoredLayout(model, tensors, stored)
    result = []
    for part in parts:
        keys = layout.keys(part.names)
        cut = {} if keys else layout.views(part.names)
        if all(view.shape == part.shape and view.is_contiguous() for view in cut.values()):
            # A name that the files use for another tensor must not pass for this one.
            names = keys or cut or [f"{n} (renamed)" if n in stored else n for n in part.names]
            result.append(dataclasses.replace(part, names=tuple(names)))
        elif part.sharded:
            raise InvalidArgumentError(
                f"the files cut {part.names[0]} otherwise than the model, so no share of it can be "
                "streamed. Load the model on the CPU with from_pretrained before manage()"
            )
        else:
            result += [
                Part((key,), part.owner, tuple(view.shape), window=view)
                for key, view in cut.items()
            ]
    return result
