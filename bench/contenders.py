"""Training with twinmem, and with plain PyTorch. All have bf16 weights and AdamW, and clip."""

from __future__ import annotations

import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import twinmem
from harness import Result, seconds_per_call
from twinmem import _core

LR = 1e-4
MAX_GRAD_NORM = 1.0


@dataclasses.dataclass
class Contender:
    #: Takes a step's micro-batches, and returns the loss of the first.
    step: Callable[[list[torch.Tensor]], torch.Tensor]
    #: Whether it is still tuning itself, so that timing should not start.
    warming: Callable[[], bool] = lambda: False
    details: Callable[[], Result] = dict
    runtime: twinmem.Runtime | None = None


def _backward(model: nn.Module, batches: list[torch.Tensor]) -> torch.Tensor:
    losses = []
    for batch in batches:
        loss = model(batch, labels=batch).loss
        (loss / len(batches)).backward()
        losses.append(loss.detach())
    first: torch.Tensor = losses[0]
    return first


def one_rank() -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    store = os.path.join(tempfile.mkdtemp(), "store")
    dist.init_process_group("cpu:gloo,cuda:nccl", f"file://{store}", rank=0, world_size=1)


def compute_only(model: nn.Module, _limit_bytes: int | None, _micro_batches: int) -> Contender:
    """Forward and backward with no optimizer and no limit."""
    last: list[torch.Tensor] = []

    def step(batches: list[torch.Tensor]) -> torch.Tensor:
        model.zero_grad()
        last[:] = batches[:1]
        return _backward(model, batches)

    def forward() -> None:
        model(last[0], labels=last[0])

    return Contender(step, details=lambda: {"forward_seconds": seconds_per_call(forward, 1)})


def resident(model: nn.Module, _limit_bytes: int | None, _micro_batches: int) -> Contender:
    """Plain PyTorch with everything on the GPU and no limit: fused AdamW on fp32 masters."""
    weights = list(model.parameters())
    masters = [weight.detach().float() for weight in weights]
    gradients = [torch.empty_like(master) for master in masters]
    for master, gradient in zip(masters, gradients, strict=True):
        master.grad = gradient
    optimizer = torch.optim.AdamW(masters, lr=LR, fused=True)

    def step(batches: list[torch.Tensor]) -> torch.Tensor:
        loss = _backward(model, batches)
        with torch.no_grad():
            torch._foreach_copy_(gradients, [w.grad for w in weights if w.grad is not None])
            nn.utils.clip_grad_norm_(masters, MAX_GRAD_NORM)
            optimizer.step()
            torch._foreach_copy_(list(weights), masters)
        model.zero_grad()
        return loss

    return Contender(step)


def train_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: list[torch.Tensor],
    clip: bool = False,
) -> torch.Tensor:
    """`clip` is for an optimizer that does not clip by itself."""
    loss = _backward(model, batches)
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return loss


def no_runtime(model: nn.Module, _limit_bytes: int | None, _micro_batches: int) -> Contender:
    """twinmem's AdamW on its own, with everything on the GPU and no limit."""
    optimizer = twinmem.optim.AdamW(model.parameters(), lr=LR, max_grad_norm=MAX_GRAD_NORM)
    return Contender(functools.partial(train_step, model, optimizer))


def managed(
    model: nn.Module,
    limit_bytes: int | None,
    _micro_batches: int,
    cpu_share: Any = "auto",
    optimizer_class: Any = twinmem.optim.AdamW,
    **options: Any,
) -> Contender:
    optimizer = optimizer_class(
        model.parameters(), lr=LR, max_grad_norm=MAX_GRAD_NORM, cpu_share=cpu_share
    )
    runtime = twinmem.manage(model, optimizer, memory_limit=limit_bytes, **options)

    def warming() -> bool:
        # A step's updates run in the next iteration, so a plan is two steady iterations old.
        recent = runtime.history[-2:]
        streams = recent[-1].h2d_bytes > 0
        # A new share or slack brings a new plan, which shows in the bytes moved.
        changing = len({stats.h2d_bytes for stats in runtime.history[-3:]}) > 1
        settling = len(runtime.history) < 7 or optimizer._core.tuning or changing
        return not all(stats.steady for stats in recent) or (streams and settling)

    def details() -> Result:
        last = runtime.last_iteration
        assert last is not None
        return {
            "version": twinmem.__version__,
            "cpu_share": optimizer.cpu_share,
            "cpu_threads": _core.cpu_thread_count(),
            "simd": _core.simd_level(),
            "h2d_bytes": last.h2d_bytes,
            "d2h_bytes": last.d2h_bytes,
            "stall_seconds": last.stall_seconds,
            "activation_d2h_bytes": last.d2h_bytes_by_kind["activation"],
            "kept_bytes": last.kept_bytes,
            "steady": "".join(str(int(stats.steady)) for stats in runtime.history),
            "pinned_bytes": last.peak_host_bytes,
            "peak_model_bytes": last.peak_model_bytes,
            "model_data_bytes": runtime.model_bytes("device") + runtime.model_bytes("host"),
        }

    return Contender(functools.partial(train_step, model, optimizer), warming, details, runtime)


def twinmem_fsdp2(model: nn.Module, limit_bytes: int | None, micro_batches: int) -> Contender:
    """twinmem and its AdamW inside FSDP2, on bf16 shards."""
    from torch.distributed.fsdp import fully_shard

    one_rank()
    for layer in model.get_submodule("model.layers").children():
        fully_shard(layer)
    fully_shard(model)
    return managed(model, limit_bytes, micro_batches)
