"""The names of a model's tensors in a checkpoint, or in another program's files."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Collection, Iterable, Iterator

import torch
from torch import nn

from twinmem import _bitsandbytes, _core
from twinmem._checkpoint.adapters import Adapters, name_in_base
from twinmem._checkpoint.stored_layout import StoredLayout
from twinmem._errors import InvalidArgumentError
from twinmem._leaves import is_wrapper, named_leaves
from twinmem._members import Members
from twinmem._torch import dtensors, internals

MODEL = "model"


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """What one stored tensor of this `shape` is in the model: `owner`, or a window into that."""

    names: tuple[str, ...]
    owner: torch.Tensor
    shape: tuple[int, ...]
    #: Whether `owner` holds only this rank's share. The core or the DTensor `whole` knows which.
    sharded: bool = False
    #: A view on the meta device, whose strides and offset cut the owner.
    window: torch.Tensor | None = None
    #: The tensor of a subclass that `owner` is a further leaf of.
    whole: torch.Tensor | None = None

    def piece(self) -> _core.Piece:
        owner, window = self.owner, self.window
        if window is None:
            wrapper = self.whole if self.whole is not None and is_wrapper(self.whole) else owner
            return _core.Piece(MODEL, list(self.names), owner, follows=wrapper)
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


def _parts(named: Iterable[tuple[str, torch.Tensor, nn.Module | None]]) -> list[Part]:
    """One for each leaf of these tensors, with all its names."""
    found: dict[int, Part] = {}
    for name, tensor, module in named:
        for leaf_name, leaf in named_leaves(name, tensor, module):
            whole = None if leaf is tensor else tensor
            if whole is None or not _bitsandbytes.is_second_name(leaf_name):
                sharded = dtensors.is_dtensor(tensor) and leaf is dtensors.local_of(tensor)
                shape = tuple((tensor if sharded else leaf).shape)
                part = found.get(id(leaf)) or Part((), leaf, shape, sharded, whole=whole)
                found[id(leaf)] = dataclasses.replace(part, names=(*part.names, leaf_name))
    return list(found.values())


def model_parts(model: nn.Module, name: str = "") -> list[Part]:
    """The weights and the persistent buffers."""
    found = []
    for prefix, module in model.named_modules(prefix=name, remove_duplicate=False):
        _bitsandbytes.use_stored_layout(module)
        skipped = internals.non_persistent_buffers(module)
        weights, buffers = internals.parameter_table(module), internals.buffer_table(module)
        for key, tensor in (*weights.items(), *buffers.items()):
            if tensor is not None and key not in skipped:
                found.append((saved_name(prefix, key), tensor, module))
    return _parts(found)


def saved_members(
    members: Members, model: list[Part], stepped: list[torch.Tensor]
) -> _core.SavedMembers:
    """All members. The core picks those that belong in a checkpoint."""
    members.warn_of_dropped()
    each = [model_parts(module, name) for name, module in members.modules.items()]
    for named in members.tensor_lists().values():
        each.append(_parts((name, tensor, None) for name, tensor in named))
    pieces = [[part.piece() for part in parts] for parts in each]
    return _core.SavedMembers([part.piece() for part in model] if each else [], pieces, stepped)


def stateful_modules(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The modules that have extra state, each with the name of that."""
    for name, module in model.named_modules(prefix=prefix):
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
    model, parts = _without_adapters(model, parts, stored)
    if not reader.is_checkpoint:
        parts = _as_stored(model, parts, stored)
    found = [part for part in parts if any(name in stored for name in part.names)]
    # Different Parameters can be one memory, of which savers keep one name.
    filled = {_memory(part.owner) for part in found if not part.sharded} | set(found)
    missing = [part for part in parts if not {part, _memory(part.owner)} & filled]
    # Earlier releases saved bitsandbytes' codes without their scales.
    scales = [part for part in missing if part.whole is not None and not is_wrapper(part.whole)]
    unused = sorted(stored - {name for part in parts for name in part.names})
    if reader.is_checkpoint and scales and len(scales) == len(missing) and not unused:
        missing = []
        warnings.warn(
            f"{path} lacks the scales {some_of(part.names[0] for part in scales)}, so it is right "
            "only for a model that was quantised from the same weights",
            stacklevel=4,
        )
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


def _without_adapters(
    model: nn.Module, parts: list[Part], stored: Collection[str]
) -> tuple[nn.Module, list[Part]]:
    """The model and its names as they were before PEFT, unless it was saved with its adapters."""
    adapters = Adapters(model)
    names = [name for part in parts for name in part.names]
    if not adapters.configs or any(n in stored and n != name_in_base(n, "") for n in names):
        return model, parts
    base, prefix = adapters.base()
    if prefix and any(name in stored for name in names):
        return model, parts
    earlier = [tuple(name_in_base(name, prefix) for name in part.names) for part in parts]
    # The copy of a tied module is not tied, but the files may have only the other name.
    tied = {name: each for each in sorted(earlier, key=len) for name in each}
    pairs = zip(parts, earlier, strict=True)
    return base, [dataclasses.replace(part, names=tied[each[0]]) for part, each in pairs]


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
