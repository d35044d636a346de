"""Fills a model that PEFT has adapted from the files of its base model."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import Any

import torch
from torch import nn

from twinmem._errors import InvalidArgumentError
from twinmem._leaves import module_leaves

# PEFT moves a layer into its adapter, and keeps a copy beside each module that trains whole.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_LORA_MATRIX = re.compile(r"\.lora_(?:embedding_)?[AB]\.([^.]+)")
_WAY_OUT = "Add this adapter after manage(), or load the base model with from_pretrained"


class Adapters:
    """The adapters of one model, which may be none."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        found = (getattr(module, "peft_config", None) or {} for module in model.modules())
        #: The configuration of each adapter, by its name.
        self.configs: dict[str, Any] = {name: each[name] for each in found for name in each}

    def base(self) -> tuple[nn.Module, str]:
        """The model that PEFT was given, and what now stands before its names."""
        if any(getattr(config, "layer_replication", None) for config in self.configs.values()):
            raise InvalidArgumentError(
                f"layer_replication numbers the layers otherwise than the files. {_WAY_OUT}"
            )
        path, base = next(pair for pair in self._model.named_modules() if not _is_pefts(pair[1]))
        return base, f"{path}." if path else ""

    def is_plain_lora(self, name: str) -> bool:
        """Whether this tensor starts in a way that does not depend on the base weights."""
        found = _LORA_MATRIX.search(name)
        return found is not None and _starts_plainly(self.configs.get(found[1]))

    def check_can_start(self, name: str) -> None:
        """Many kinds start from the base weights, or in a way that only their constructor knows."""
        of_adapter = not self.configs.keys().isdisjoint(name_in_base(name, "").split("."))
        if of_adapter and not self.is_plain_lora(name):
            raise InvalidArgumentError(
                f"{name} belongs to an adapter that twinmem cannot initialise. It can do so only "
                f'for LoRA with init_lora_weights=True or "gaussian". {_WAY_OUT}'
            )

    def initialise(self, unset: Container[torch.Tensor]) -> None:
        """Call it last, since a model's own initialisers take adapters for ordinary layers."""
        plain = {name: each for name, each in self.configs.items() if _starts_plainly(each)}
        layer: Any
        for layer in self._model.modules() if plain else ():
            if not hasattr(type(layer), "reset_lora_parameters"):
                continue
            named = module_leaves(layer, "layer")[0]
            new = {m[1] for key, leaf in named if leaf in unset and (m := _LORA_MATRIX.search(key))}
            for name in filter(new.__contains__, plain):
                layer.reset_lora_parameters(name, plain[name].init_lora_weights)


def name_in_base(name: str, prefix: str) -> str:
    return _WRAPPERS.sub("", name.removeprefix(prefix))


def _is_pefts(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def _starts_plainly(config: Any) -> bool:
    is_lora = config is not None and config.peft_type == "LORA"
    return is_lora and config.init_lora_weights in (True, "gaussian")
