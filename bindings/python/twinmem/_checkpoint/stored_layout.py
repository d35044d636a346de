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
from twinmem._torch.internals import storage_key


class _NoCopies(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.Tensor.contiguous, torch.Tensor.clone, torch.clone):
            return args[0]
        return func(*args, **kwargs or {})


class StoredLayout:
    """Where a model's tensors are among the `stored` keys, by the rules of `from_pretrained`.

    `tensors` has a stand-in of its own on the meta device for each name.
    """

    def __init__(
        self, model: nn.Module, tensors: Mapping[str, torch.Tensor], stored: Collection[str]
    ) -> None:
        self._prefix = getattr(model, "base_model_prefix", "")
        #: For a name, the keys that hold its values as they are.
        self._keys: dict[str, list[str]] = {}
        #: For a name, one of the keys that transformers makes it from.
        self._sources: dict[str, str] = {}
        self._views: dict[str, dict[str, torch.Tensor]] = {}
        if (loading := _loading_module(model)) is not None:
            self._follow_transformers(loading, model, tensors, stored)
        else:
            shift = _prefix_shift(self._prefix, tensors, stored)
            self._keys = {name: [shift(name)] for name in tensors if shift(name) in stored}

    def _follow_transformers(
        self,
        loading: Any,
        model: nn.Module,
        tensors: Mapping[str, torch.Tensor],
        stored: Collection[str],
    ) -> None:
        mapping = importlib.import_module("transformers.conversion_mapping")
        rules = mapping.get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]

        def before_converters(key: str) -> str:
            renamed: str = loading.rename_source_key(key, renamings, [])[0]
            return renamed.removeprefix(f"{self._prefix}.")

        others = {}
        for key in sorted(stored, key=loading.dot_natural_key):
            name, converter = loading.rename_source_key(
                key, renamings, converters, self._prefix, tensors
            )
            if name not in tensors and key in tensors:
                name, converter = key, None
            if name in tensors and converter is None:
                self._keys.setdefault(name, []).append(key)
                continue
            self._sources[name] = others[before_converters(key)] = key
        with _NoCopies():
            saved = loading.revert_weight_conversion(model, dict(tensors))
        for name, views in _views_by_name(tensors, saved).items():
            if all(before_converters(key) in others for key in views):
                self._views[name] = {others[before_converters(k)]: v for k, v in views.items()}
        # A name that only the model's own layout has holds the model's own values.
        for name, key in self._sources.items():
            if name == key and name not in saved:
                self._keys[name] = [name]

    def keys(self, names: Collection[str]) -> list[str]:
        """The keys that hold the tensor with these names whole."""
        return [key for name in names for key in self._keys.get(name, ())]

    def views(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        """The keys that hold parts of it, each with its part as a view on the meta device."""
        views = next(filter(None, map(self._views.get, names)), {})
        source = next(filter(None, map(self._sources.get, names)), None)
        if source is not None and not views:
            raise InvalidArgumentError(
                f"transformers makes {next(iter(names))} from {source} in a way that cannot be "
                "streamed, or from tensors that the files lack. Load this model on the CPU with "
                "from_pretrained"
            )
        return views


def _loading_module(model: nn.Module) -> Any:
    if not any(kind.__module__ == "transformers.modeling_utils" for kind in type(model).__mro__):
        return None
    try:
        return importlib.import_module("transformers.core_model_loading")
    except ImportError:
        return None  # Before version 5 the files are as the model is.


def _views_by_name(
    stand_ins: Mapping[str, torch.Tensor], saved: Mapping[str, torch.Tensor]
) -> dict[str, dict[str, torch.Tensor]]:
    """What saving makes of each tensor, if that is only renaming, cutting and transposing."""
    sources = {storage_key(tensor): name for name, tensor in stand_ins.items()}
    views: dict[str, dict[str, torch.Tensor]] = {}
    for key, view in saved.items():
        if (name := sources.get(storage_key(view))) is not None:
            views.setdefault(name, {})[key] = view
    return {
        name: own
        for name, own in views.items()
        if sum(view.nbytes for view in own.values()) == stand_ins[name].nbytes
    }


def _prefix_shift(
    prefix: str, names: Collection[str], stored: Collection[str]
) -> Callable[[str], str]:
    """A model may have been saved with or without its head, which shifts all names."""
    shifts: list[Callable[[str], str]] = [
        lambda name: name,
        lambda name: name.removeprefix(f"{prefix}."),
        lambda name: f"{prefix}.{name}",
    ]
    return max(shifts, key=lambda shift: sum(shift(name) in stored for name in names))
