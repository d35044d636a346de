"""The FLUX shapes that the benchmarks run, with random weights."""

from __future__ import annotations

from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from torch import nn

#: "12B" is FLUX.1's transformer.
SHAPES: dict[str, dict[str, Any]] = {
    "tiny": {
        "num_layers": 2,
        "num_single_layers": 4,
        "num_attention_heads": 2,
        "attention_head_dim": 32,
        "joint_attention_dim": 64,
        "pooled_projection_dim": 32,
        "axes_dims_rope": (8, 12, 12),
    },
    "12B": {
        "num_layers": 19,
        "num_single_layers": 38,
        "num_attention_heads": 24,
        "attention_head_dim": 128,
        "joint_attention_dim": 4096,
        "pooled_projection_dim": 768,
        "axes_dims_rope": (16, 56, 56),
    },
}
PIXELS_PER_TOKEN = 16
CHANNELS = 64


def flux(shape: str = "12B", device: str | torch.device = "cuda") -> Any:
    """A transformer with the same bf16 weights at each call, which are drawn on `device`."""
    with torch.device("meta"):
        model = FluxTransformer2DModel(in_channels=CHANNELS, **SHAPES[shape])
    nn.Module.to(model, torch.bfloat16).to_empty(device=device)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
        else:
            nn.init.constant_(weight, 0 if name.endswith("bias") else 1)
    return model


def flux_inputs(
    shape: str = "12B",
    images: int = 1,
    pixels: int = 1024,
    text_tokens: int = 512,
    device: str | torch.device = "cuda",
) -> dict[str, torch.Tensor]:
    """The same arguments at each call, for square images of `pixels` a side."""
    sizes, side = SHAPES[shape], pixels // PIXELS_PER_TOKEN
    generator = torch.Generator().manual_seed(1)
    places = torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side))
    drawn = {
        "hidden_states": (images, side * side, CHANNELS),
        "encoder_hidden_states": (images, text_tokens, sizes["joint_attention_dim"]),
        "pooled_projections": (images, sizes["pooled_projection_dim"]),
    }
    inputs = {name: torch.randn(size, generator=generator) for name, size in drawn.items()} | {
        "timestep": torch.rand(images, generator=generator),
        "img_ids": places,
        "txt_ids": torch.zeros(text_tokens, 3),
    }
    return {name: tensor.to(device, torch.bfloat16) for name, tensor in inputs.items()}


def redraw(inputs: dict[str, torch.Tensor], seed: int) -> dict[str, torch.Tensor]:
    """Fills in other images and prompts, on their device. The same seed gives the same ones."""
    generator = torch.Generator(inputs["hidden_states"].device).manual_seed(seed)
    for name in ("hidden_states", "encoder_hidden_states", "pooled_projections"):
        inputs[name].normal_(generator=generator)
    return inputs
