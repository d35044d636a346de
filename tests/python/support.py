"""Small models, and a loop to run them in beside plain PyTorch."""

import gc
import os

import pytest
import torch
from torch import nn

DEVICE = os.environ.get("TWINMEM_TEST_DEVICE", "emulated")
ON_GPU = DEVICE.startswith("cuda")
TORCH_DEVICE = torch.device(DEVICE if ON_GPU else "cpu")
WIDTH = 64


needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript"
)


def free_leftovers():
    """Earlier tests leave garbage, a cache, and a workspace of cuBLAS for each stream."""
    gc.collect()
    if ON_GPU:
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()


def mlp(layers=8, width=WIDTH):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU())
        for _ in range(layers)
    ]
    return nn.Sequential(*blocks)


def mlp_loss(model, rows=8):
    first = next(model.parameters())
    return (
        model(torch.randn(rows, first.shape[1]).to(TORCH_DEVICE, first.dtype))
        .float()
        .square()
        .mean()
    )


def llama(**changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {
        "vocab_size": 128,
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "tie_word_embeddings": True,
        "use_cache": False,
    }
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(**(shape | changes)))


def llama_loss(model, length=16):
    tokens = torch.randint(model.config.vocab_size, (2, length)).to(TORCH_DEVICE)
    return model(tokens, labels=tokens).loss


def weight_bytes(model):
    return sum(weight.nbytes for weight in model.parameters())


def train(model, optimizer, loss_of, steps=4, seed=1):
    """The user's loop. The last step's gradients stay, so that they can be compared."""
    torch.manual_seed(seed)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


def snapshot(model, optimizer=None):
    """Copies of the weights, buffers, gradients and optimizer state, by name."""
    tensors = dict(model.state_dict())
    for name, weight in model.named_parameters():
        if weight.grad is not None:
            tensors[f"{name}.grad"] = weight.grad
        state = optimizer.state.get(weight, {}) if optimizer else {}
        tensors |= {
            f"{name}.{key}": value for key, value in state.items() if torch.is_tensor(value)
        }
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    different = [
        name
        for name, tensor in expected.items()
        if actual[name].dtype != tensor.dtype or not torch.equal(actual[name], tensor)
    ]
    assert not different, different
