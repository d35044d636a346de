"""Builds and runs the denoisers of diffusers. A token is one patch of an image's latents."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from twinmem._errors import InvalidArgumentError
from twinmem._tools.plan.dry_run import DryRun
from twinmem._tools.plan.subject import USE_A_TRACE, Subject, library
from twinmem._torch.patches import Patch

#: The classes whose inputs are known, each with the length to which its pipeline pads a prompt.
_PROMPT_TOKENS = {
    "FluxTransformer2DModel": 512,
    "Flux2Transformer2DModel": 512,
    "QwenImageTransformer2DModel": 512,
    "WanTransformer3DModel": 512,
    "SD3Transformer2DModel": 333,
    "PixArtTransformer2DModel": 300,
    "SanaTransformer2DModel": 300,
    "DiTTransformer2DModel": 0,
    "UNet2DConditionModel": 77,
    "UNet2DModel": 0,
}
#: The first of these fields that is set gives the width of a prompt's embedding.
_PROMPT_WIDTHS = "joint_attention_dim text_dim caption_channels encoder_hid_dim cross_attention_dim"
#: An image of 1,024 by 1,024 pixels, for a config that gives no size.
_USUAL_TOKENS = 4096
#: A UNet has no patches. With this one, a token covers as many pixels as in most transformers.
_UNET_PATCH = 2


def _grid(tokens: int) -> tuple[int, int]:
    """The rows and columns that come nearest to a square."""
    rows = next(each for each in range(math.isqrt(tokens), 0, -1) if tokens % each == 0)
    return rows, tokens // rows


def _empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _inputs(model: Any, batch: int, length: int, prompt: int) -> dict[str, Any]:
    config, takes = model.config, inspect.signature(model.forward).parameters
    (rows, columns), patch = _grid(length), config.get("patch_size", _UNET_PATCH)
    if "img_ids" in takes or "img_shapes" in takes:
        image = _empty(batch, length, config.in_channels)
    elif isinstance(patch, int):
        image = _empty(batch, config.in_channels, rows * patch, columns * patch)
    else:
        image = _empty(batch, config.in_channels, patch[0], rows * patch[1], columns * patch[2])
    inputs: dict[str, Any] = {next(iter(takes)): image, "timestep": _empty(batch)}
    if prompt:
        width = next(config[key] for key in _PROMPT_WIDTHS.split() if config.get(key))
        inputs["encoder_hidden_states"] = _empty(batch, prompt, width)
    if "pooled_projections" in takes:
        inputs["pooled_projections"] = _empty(batch, config.pooled_projection_dim)
    if config.get("guidance_embeds"):
        inputs["guidance"] = _empty(batch)
    if "img_ids" in takes:
        axes = len(config.axes_dims_rope)
        inputs |= {"img_ids": _empty(length, axes), "txt_ids": _empty(prompt, axes)}
    if "img_shapes" in takes:
        inputs["img_shapes"] = [[(1, rows, columns)]] * batch
    if config.get("num_class_embeds") or config.get("norm_type") == "ada_norm_zero":
        inputs["class_labels"] = _empty(batch, dtype=torch.long)
    if config.get("addition_embed_type") == "text_time":
        # Six numbers give an image's sizes and its crop. The pooled prompt is the rest.
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        added = {"text_embeds": _empty(batch, pooled), "time_ids": _empty(batch, 6)}
        inputs["added_cond_kwargs"] = added
    if getattr(model, "use_additional_conditions", False):
        added = {"resolution": _empty(batch, 2), "aspect_ratio": _empty(batch, 1)}
        inputs["added_cond_kwargs"] = added
    return inputs


def _recomputed(module: Any, *arguments: Any) -> Any:
    return checkpoint(module, *arguments, use_reentrant=False, preserve_rng_state=False)


class DiffusionModel(Subject):
    library_name = "diffusers"

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields, self.name = copy.deepcopy(dict(fields)), fields["_class_name"]
        if self.name not in _PROMPT_TOKENS:
            raise InvalidArgumentError(
                f"the inputs of diffusers' {self.name} are not known. {USE_A_TRACE}"
            )
        self._prompt = _PROMPT_TOKENS[self.name]
        self._class: Any = getattr(library("diffusers"), self.name, None)
        if self._class is None:
            raise InvalidArgumentError(f"this diffusers has no {self.name}. Upgrade it")
        arguments = inspect.signature(self._class.__init__).parameters
        fields = {key: each.default for key, each in arguments.items()} | self.fields
        # Each level of a UNet but the last halves the image.
        self._side_grain: int = 2 ** max(len(fields.get("block_out_channels", ())) - 2, 0)
        size, patch = fields.get("sample_size"), fields.get("patch_size", _UNET_PATCH)
        side = size // patch if isinstance(size, int) and isinstance(patch, int) else 0
        self.usual_sequence = side**2 or _USUAL_TOKENS
        if fields.get("pos_embed_max_size"):
            self.most_positions = fields["pos_embed_max_size"] ** 2
        prompt = f", with a prompt of {self._prompt} more" if self._prompt else ""
        self.notes = (f"A sequence is the tokens of one image{prompt}.",)

    def length_within(self, length: int) -> int:
        side = math.isqrt(super().length_within(length))
        return max(side - side % self._side_grain, self._side_grain) ** 2

    def build(self, checkpointing: bool) -> nn.Module:
        fields = {key: value for key, value in self.fields.items() if key != "quantization_config"}
        model = self._class.from_config(fields).to(torch.bfloat16)
        if checkpointing:
            model.enable_gradient_checkpointing(_recomputed)
        trained: nn.Module = model.train()
        return trained

    def train(self, run: DryRun, model: Any, batch: int, length: int, fused_loss: bool) -> None:
        original = functional.scaled_dot_product_attention

        def attention(query: Any, key: Any, value: Any, *more: Any, **options: Any) -> Any:
            # Another thread may be running a real model.
            if not query.is_meta:
                return original(query, key, value, *more, **options)
            causal = options.get("is_causal", False)
            return run.attention(query, key, value, None, causal).transpose(1, 2)

        def forward() -> Any:
            noise = model(**_inputs(model, batch, length, self._prompt))[0].float()
            return functional.mse_loss(noise, torch.empty_like(noise))

        patch = Patch(functional, "scaled_dot_product_attention", attention)
        try:
            run.train(forward)
        finally:
            patch.remove()
