"""Where bitsandbytes keeps the scales of its weights. It is never imported here."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import nn


@functools.cache
def _classes_of(kind: type) -> set[str]:
    return {base.__name__ for base in kind.__mro__ if base.__module__.startswith("bitsandbytes.")}


def _is_a(tensor: object, class_name: str) -> bool:
    kind: type = type(tensor)
    return class_name in _classes_of(kind)


def tensors_beside(weight: Any, owner: nn.Module | None) -> dict[str, torch.Tensor]:
    """The tensors that belong to a `Params4bit` or an `Int8Params`, by name."""
    found: dict[str, torch.Tensor | None] = {}
    if _is_a(weight, "Params4bit") and (state := weight.quant_state) is not None:
        # With its type in a name, a checkpoint of NF4 codes cannot be read as FP4.
        found = {f"{state.quant_type}_absmax": state.absmax, "quant_map": state.code}
        if state.nested:
            found["nested_absmax"] = state.state2.absmax
            found["nested_quant_map"] = state.state2.code
            found["nested_offset"] = state.offset
    elif _is_a(weight, "Int8Params") and not weight.has_fp16_weights:
        # The first forward hands both over to the module. CB is another name for the weight.
        holder = weight if weight.SCB is not None else getattr(owner, "state", None)
        found = {key: getattr(holder, key, None) for key in ("SCB", "CB")}
    return {key: tensor for key, tensor in found.items() if tensor is not None}


def is_second_name(leaf_name: str) -> bool:
    """Whether this leaf has the memory of its weight, so that a checkpoint leaves it out."""
    return leaf_name.endswith(".CB")


def use_stored_layout(module: nn.Module) -> None:
    """Undoes the repacking of 4-bit weights that inference on some CPUs leaves behind."""
    for _, weight in nn.Module.named_parameters(module, recurse=False):
        if getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", False):
            module.state_dict()


def quantise(model: nn.Module, device: torch.device) -> None:
    """Does what `model.to(device)` would to these weights, but takes each back off the device."""
    for module in model.modules():
        weights: list[Any] = [w for _, w in nn.Module.named_parameters(module, recurse=False)]
        for weight in (weight for weight in weights if type(weight) is not nn.Parameter):
            if _is_a(weight, "Params4bit") and not weight.is_meta:
                use_stored_layout(module)
                _quantise_4bit(weight, device)
            elif _is_a(weight, "Int8Params") and not weight.is_meta:
                _quantise_8bit(weight, module, device)


def _quantise_4bit(weight: Any, device: torch.device) -> None:
    if not weight.bnb_quantized:
        origin = weight.device
        weight.to(device)
        weight.data = weight.data.to(origin)
        weight.quant_state.to(origin)


def _quantise_8bit(weight: Any, module: nn.Module, device: torch.device) -> None:
    if weight.has_fp16_weights:
        warnings.warn(
            "Int8Params with has_fp16_weights=True keep a quantised copy of each weight on the "
            "device, which twinmem cannot move. Pass has_fp16_weights=False, or leave it room",
            stacklevel=1,
        )
        return
    if weight.dtype != torch.int8 and weight.is_cpu:
        weight.to(device)
        weight.data, weight.SCB = weight.data.cpu(), weight.SCB.cpu()
    if (codes := tensors_beside(weight, module).get("CB")) is not None:
        codes.data = weight.data
