"""How the files of a transformers model name and cut its tensors, which is not always as it does.

Each expert, for one, is a tensor in the files and a slice of a larger weight in the model.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from twinmem._errors import InvalidArgumentError


class _NoCopies(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.Tensor.contiguous, torch.Tensor.clone, torch.clone):
            return args[0]
        return func(*args, **kwargs or {})


def stored_views(
    model: nn.Module, tensors: Mapping[str, torch.Tensor]
) -> dict[str, dict[str, torch.Tensor]]:
    """For each name, what `save_pretrained` would make of it, as views on the meta device.

    It runs the model's own conversion with copies left out. A name has no views if that is more
    than renaming, cutting and transposing.
    """
    stand_ins = {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        for name, tensor in tensors.items()
    }
    converted = stand_ins
    if any(kind.__module__ == "transformers.modeling_utils" for kind in type(model).__mro__):
        try:
            convert = importlib.import_module("transformers.core_model_loading")
        except ImportError:
            pass  # Before version 5 the files are as the model is.
        else:
            with _NoCopies():
                converted = convert.revert_weight_conversion(model, dict(stand_ins))
    sources = {tensor.untyped_storage()._cdata: name for name, tensor in stand_ins.items()}
    views: dict[str, dict[str, torch.Tensor]] = {name: {} for name in tensors}
    for key, view in converted.items():
        if (name := sources.get(view.untyped_storage()._cdata)) is not None:
            views[name][key] = view
    for name, own in views.items():
        if sum(view.nbytes for view in own.values()) != stand_ins[name].nbytes:
            own.clear()
        if not own and name in converted:
            raise InvalidArgumentError(
                f"transformers changes the values of {name} as it loads them, so they cannot be "
                "streamed. Load this model on the CPU with from_pretrained"
            )
    return views


def prefix_shift(
    model: nn.Module, names: Collection[str], stored: Collection[str]
) -> Callable[[str], str]:
    """A model may have been saved with or without its head, which shifts all names."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    shifts: list[Callable[[str], str]] = [
        lambda name: name,
        lambda name: name.removeprefix(prefix),
        lambda name: prefix + name,
    ]
    return max(shifts, key=lambda shift: sum(shift(name) in stored for name in names))
