"""How large a model's weights are when they are quantised."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, Literal

from torch import nn

from twinmem._errors import InvalidArgumentError
from twinmem._tools.plan.subject import head_of

QuantizationName = Literal["nf4", "int8", "fp8", "none"]


@dataclasses.dataclass(frozen=True)
class Quantization:
    name: str
    bits: int
    #: So many elements share a scale. With None, a row does.
    group: int | None = None
    scale_bytes: float = 4
    #: The modules that stay as they are, beside the head.
    skipped: tuple[str, ...] = ()
    #: Whether it also takes the stacked weights of a mixture of experts.
    takes_experts: bool = False
    #: The codes are buffers, which twinmem leaves on the device.
    in_buffers: bool = False

    def stored_bytes(self, model: nn.Module) -> dict[str, int]:
        """By name, for each weight that it quantises."""
        head, sizes = head_of(model), {}
        for name, weight in model.named_parameters():
            module = model.get_submodule(name.rpartition(".")[0])
            linear = isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
            experts = self.takes_experts and weight.dim() == 3 and "experts" in name
            skipped = module is head or any(f".{each}." in f".{name}." for each in self.skipped)
            if ((linear and weight.dim() == 2) or experts) and not (
                skipped or weight.requires_grad
            ):
                scales = weight.numel() / (self.group or weight.shape[-1])
                sizes[name] = math.ceil(weight.numel() * self.bits / 8 + scales * self.scale_bytes)
        return sizes


# With double quantisation, each scale is a byte, and 256 of those share one in fp32.
_NF4 = Quantization("nf4", 4, group=64, scale_bytes=1 + 4 / 256)
QUANTIZATIONS = {
    "nf4": _NF4,
    "int8": Quantization("int8", 8),
    "fp8": Quantization("fp8", 8),
    "none": None,
}


def _whole(fields: Mapping[str, Any], key: str, default: int, least: int, most: int) -> int:
    value = default if fields.get(key) is None else fields[key]
    if type(value) is not int or not least <= value <= most:
        raise InvalidArgumentError(
            f'"{key}" of the quantization_config must be a whole number from {least} to {most:,}, '
            f"not {value!r:.40}"
        )
    return value


def _format_of(fields: Mapping[str, Any]) -> Quantization | None:
    method = fields.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes" and fields.get("load_in_4bit"):
        scale_bytes = _NF4.scale_bytes if fields.get("bnb_4bit_use_double_quant") else 4
        name = str(fields.get("bnb_4bit_quant_type", "fp4"))
        return dataclasses.replace(_NF4, name=name, scale_bytes=scale_bytes)
    if method == "bitsandbytes" and fields.get("load_in_8bit"):
        return QUANTIZATIONS["int8"]
    if method in ("gptq", "awq"):
        bits, group = _whole(fields, "bits", 4, 1, 8), _whole(fields, "group_size", 128, -1, 2**24)
        # Each group has a scale in 16 bits, and a zero point.
        name = f"{bits}-bit {'GPTQ' if method == 'gptq' else 'AWQ'}"
        return Quantization(
            name, bits, max(group, 0) or None, 2 + bits / 8, takes_experts=True, in_buffers=True
        )
    if method == "fp8":
        return Quantization("fp8", 8, group=128 * 128, takes_experts=True)
    if method == "torchao":
        # It is a name in some versions, and a nested object with its class's name in others.
        kind = re.search(r"int4|nf4|int8|float8", str(fields.get("quant_type")).lower()[:200])
        formats = {
            "int4": Quantization("int4", 4, group=128),
            "nf4": _NF4,
            "int8": Quantization("int8", 8),
            "float8": Quantization("fp8", 8),
        }
        return formats[kind[0]] if kind else None
    return None


def quantization_of(fields: Mapping[str, Any], name: str | None) -> Quantization | None:
    """The one that is named, or else the one that a model's config describes."""
    if name is not None:
        if name not in QUANTIZATIONS:
            raise InvalidArgumentError(
                f"quantization is one of {', '.join(QUANTIZATIONS)}, not {name!r}"
            )
        return QUANTIZATIONS[name]
    described = fields.get("quantization_config")
    if not described:
        return None
    found = _format_of(described) if isinstance(described, Mapping) else None
    if found is None:
        what = described.get("quant_method") if isinstance(described, Mapping) else described
        raise InvalidArgumentError(
            f"the config's quantization_config is of a kind that is not known ({what!r:.60}). Give "
            f"the nearest of {', '.join(QUANTIZATIONS)} as the quantization"
        )
    skipped = described.get("llm_int8_skip_modules") or described.get("modules_to_not_convert")
    return dataclasses.replace(found, skipped=tuple(skipped) if isinstance(skipped, list) else ())
