"""The Llama shapes that the benchmarks train, with random weights."""

from __future__ import annotations

import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

VOCABULARY = 32_000
SEQUENCE = 2048

# Hidden size, MLP size, layers, heads, KV heads.
SHAPES = {
    "tiny": (64, 160, 2, 4, 2),
    "1B": (2048, 8192, 16, 32, 8),
    "3B": (3072, 8192, 28, 24, 8),
    "7B": (4096, 14336, 32, 32, 8),
    "12B": (5120, 14336, 42, 40, 8),
}


def config(shape: str) -> LlamaConfig:
    hidden, mlp, layers, heads, kv_heads = SHAPES[shape]
    return LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        max_position_embeddings=SEQUENCE,
        use_cache=False,
    )


def llama(shape: str, device: str | torch.device = "cuda") -> nn.Module:
    """The same bf16 weights at each call, with activation checkpointing on."""
    torch.manual_seed(0)
    with torch.device(device):
        model: nn.Module = AutoModelForCausalLM.from_config(config(shape), dtype=torch.bfloat16)
    model.get_submodule("").gradient_checkpointing_enable(  # type: ignore[operator]
        gradient_checkpointing_kwargs={"use_reentrant": False}
    )
    return model.train()


def batches(count: int, tokens: int, device: str | torch.device = "cuda") -> list[torch.Tensor]:
    """The same token ids at each call, `tokens` to a batch."""
    length = min(SEQUENCE, tokens)
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(VOCABULARY, (count, tokens // length, length), generator=generator)
    return list(ids.to(device))
