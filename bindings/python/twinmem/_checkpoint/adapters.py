"""Fills a model that PEFT has adapted from the files of its base model."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import nn

# PEFT moves a layer into its adapter, and keeps a copy beside each module that trains whole.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def configs_of(model: nn.Module) -> dict[str, Any]:
    """The configuration of each adapter, by its name."""
    found = (vars(module).get("peft_config", {}) for module in model.modules())
    return {name: config for configs in found for name, config in configs.items()}


def base_of(model: nn.Module) -> tuple[nn.Module, str]:
    """The model that `get_peft_model` was given, and what now stands before its names."""
    base = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    path = next(name for name, module in model.named_modules() if module is base)
    return base, f"{path}." if path else ""


def name_in_base(name: str, prefix: str) -> str:
    return _WRAPPERS.sub("", name.removeprefix(prefix))


def is_adapted_layer(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names") and hasattr(module, "base_layer")


def initialise(layer: Any, configs: Mapping[str, Any], unset: Container[torch.Tensor]) -> None:
    """Starts plain LoRA as PEFT does. Other kinds start from the base weights, and are left."""
    for name, config in configs.items() if hasattr(layer, "reset_lora_parameters") else ():
        own = [weight for key, weight in layer.named_parameters() if name in key.split(".")]
        way = getattr(config, "init_lora_weights", None)
        if way in (True, "gaussian") and all(weight in unset for weight in own):
            layer.reset_lora_parameters(name, way)
