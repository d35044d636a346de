"""The Llama shapes that the benchmarks train, with random weights."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

SEQUENCE = 2048


class Shape(NamedTuple):
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int = 32_000
    tied: bool = False


SHAPES = {
    "tiny": Shape(64, 160, 2, 4, 2),
    "1B": Shape(2048, 8192, 16, 32, 8),
    "3B": Shape(3072, 8192, 28, 24, 8),
    "3B-wide": Shape(3072, 8192, 28, 24, 8, 128_256, tied=True),
    "7B": Shape(4096, 14336, 32, 32, 8),
    "8B": Shape(4096, 14336, 32, 32, 8, 128_256),
    "12B": Shape(5120, 14336, 42, 40, 8),
    "24B": Shape(5120, 32768, 42, 40, 8),
}


def config(shape: str, sequence: int = SEQUENCE) -> LlamaConfig:
    sizes = SHAPES[shape]
    return LlamaConfig(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.hidden,
        intermediate_size=sizes.mlp,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        max_position_embeddings=sequence,
        tie_word_embeddings=sizes.tied,
        use_cache=False,
    )


def llama(
    shape: str,
    device: str | torch.device = "cuda",
    *,
    sequence: int = SEQUENCE,
    checkpointing: bool = True,
    liger: bool = False,
) -> nn.Module:
    """The same bf16 weights at each call. Liger's kernels stay on for the rest of the process."""
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    torch.manual_seed(0)
    with torch.device(device):
        model: nn.Module = AutoModelForCausalLM.from_config(
            config(shape, sequence), dtype=torch.bfloat16
        )
    if checkpointing:
        model.get_submodule("").gradient_checkpointing_enable(  # type: ignore[operator]
            gradient_checkpointing_kwargs={"use_reentrant": False}
        )
    return model.train()


def batches(
    count: int,
    tokens: int,
    device: str | torch.device = "cuda",
    sequence: int = SEQUENCE,
    seed: int = 1,
) -> list[torch.Tensor]:
    """The same token ids for each seed, `tokens` to a batch. They suit every shape."""
    length = min(sequence, tokens)
    generator = torch.Generator().manual_seed(seed)
    vocabulary = min(shape.vocabulary for shape in SHAPES.values())
    ids = torch.randint(vocabulary, (count, tokens // length, length), generator=generator)
    return list(ids.to(device))
