"""The systems of the training benchmark. All have bf16 weights and AdamW, and clip."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.metadata
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import twinmem
from harness import Result, seconds_per_call

LR = 1e-4
MAX_GRAD_NORM = 1.0


@dataclasses.dataclass
class Contender:
    #: Takes a step's micro-batches, and returns the loss of the first.
    step: Callable[[list[torch.Tensor]], torch.Tensor]
    #: Whether it is still tuning itself, so that timing should not start.
    warming: Callable[[], bool] = lambda: False
    details: Callable[[], Result] = dict


def _backward(model: nn.Module, batches: list[torch.Tensor]) -> torch.Tensor:
    losses = []
    for batch in batches:
        loss = model(batch, labels=batch).loss
        (loss / len(batches)).backward()
        losses.append(loss.detach())
    first: torch.Tensor = losses[0]
    return first


def _cap(limit_bytes: int | None) -> None:
    if limit_bytes is not None:
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])


def _one_rank() -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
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
    model: nn.Module, optimizer: torch.optim.Optimizer, batches: list[torch.Tensor]
) -> torch.Tensor:
    loss = _backward(model, batches)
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
    save_on_cpu: bool = False,
    **options: Any,
) -> Contender:
    optimizer = optimizer_class(
        model.parameters(), lr=LR, max_grad_norm=MAX_GRAD_NORM, cpu_share=cpu_share
    )
    runtime = twinmem.manage(model, optimizer, memory_limit=limit_bytes, **options)

    def step(batches: list[torch.Tensor]) -> torch.Tensor:
        hooks = torch.autograd.graph.save_on_cpu(pin_memory=True)
        with hooks if save_on_cpu else contextlib.nullcontext():
            return train_step(model, optimizer, batches)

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

    return Contender(step, warming, details)


def fsdp2(model: nn.Module, limit_bytes: int | None, _micro_batches: int) -> Contender:
    """fp32 parameters on the host, bf16 compute, and fused AdamW on the CPU."""
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    _one_rank()
    for weight in model.parameters():
        weight.data = weight.data.float()
    shard = functools.partial(
        fully_shard,
        mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32),
        offload_policy=CPUOffloadPolicy(),
        # The bf16 weights fit, so keeping them for backward saves a second upload.
        reshard_after_forward=False,
    )
    for layer in model.get_submodule("model.layers").children():
        shard(layer)
    shard(model)
    _cap(limit_bytes)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)

    def step(batches: list[torch.Tensor]) -> torch.Tensor:
        loss = _backward(model, batches)
        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return Contender(step, details=lambda: {"version": torch.__version__})


def twinmem_fsdp2(model: nn.Module, limit_bytes: int | None, micro_batches: int) -> Contender:
    """twinmem and its AdamW inside FSDP2, on bf16 shards."""
    from torch.distributed.fsdp import fully_shard

    _one_rank()
    for layer in model.get_submodule("model.layers").children():
        fully_shard(layer)
    fully_shard(model)
    return managed(model, limit_bytes, micro_batches)


def deepspeed(
    model: nn.Module, limit_bytes: int | None, micro_batches: int, zero: Result
) -> Contender:
    import deepspeed as library

    _one_rank()
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": MAX_GRAD_NORM,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": LR, "weight_decay": 0.01}},
        "zero_optimization": zero,
    }
    engine = library.initialize(model=model, model_parameters=model.parameters(), config=settings)[
        0
    ]
    _cap(limit_bytes)

    def step(batches: list[torch.Tensor]) -> torch.Tensor:
        losses = []
        for batch in batches:
            loss = engine(batch, labels=batch).loss
            engine.backward(loss)
            engine.step()
            losses.append(loss.detach())
        first: torch.Tensor = losses[0]
        return first

    version = importlib.metadata.version("deepspeed")
    return Contender(step, details=lambda: {"version": version, "settings": zero})


def _zero(stage: int, cpu_ratio: str = "1") -> Result:
    offload = {"device": "cpu", "pin_memory": True, "ratio": float(cpu_ratio)}
    settings = {
        "stage": stage,
        "offload_optimizer": offload,
        "overlap_comm": True,
        "reduce_bucket_size": 2e8,
    }
    if stage == 3:
        # Weights stay gathered, and the share of the state on the GPU is set in small groups.
        settings |= {
            "stage3_param_persistence_threshold": 1e12,
            "stage3_max_live_parameters": 1e12,
            "sub_group_size": 2e8,
        }
    return settings


def _reflow(main_cores: str = "3") -> Result:
    """The cores that are not kept for the main thread do the updates. Three is the default."""
    return _zero(3) | {"reflow": {"main_thread_cores": int(main_cores)}}


Factory = Callable[[nn.Module, int | None, int], Contender]
NAMES = (
    "compute, resident, no_runtime, gemini, fsdp2, twinmem_fsdp2, zero2, zero3[:CPU_RATIO], "
    "reflow[:MAIN_CORES], "
    "and each with [:CPU_SHARE]: twinmem, adamw8bit, bf16_moments, resident_activations, "
    "save_on_cpu"
)


def by_name(name: str) -> Factory:
    system, *option = name.split(":")

    def twin(**options: Any) -> Factory:
        return functools.partial(
            managed, cpu_share=float(option[0]) if option else "auto", **options
        )

    factories: dict[str, Callable[[], Factory]] = {
        "compute": lambda: compute_only,
        "resident": lambda: resident,
        "no_runtime": lambda: no_runtime,
        "twinmem": twin,
        "bf16_moments": lambda: twin(
            optimizer_class=functools.partial(twinmem.optim.AdamW, moments_dtype=torch.bfloat16)
        ),
        "adamw8bit": lambda: twin(optimizer_class=twinmem.optim.AdamW8bit),
        "resident_activations": lambda: twin(activations="resident"),
        "save_on_cpu": lambda: twin(activations="resident", save_on_cpu=True),
        "gemini": lambda: functools.partial(managed, policy="gemini", cpu_share=0.0),
        "fsdp2": lambda: fsdp2,
        "twinmem_fsdp2": lambda: twinmem_fsdp2,
        "zero2": lambda: functools.partial(deepspeed, zero=_zero(2)),
        "zero3": lambda: functools.partial(deepspeed, zero=_zero(3, *option)),
        "reflow": lambda: functools.partial(deepspeed, zero=_reflow(*option)),
    }
    if system not in factories:
        raise ValueError(f"{name} is none of {NAMES}")
    return factories[system]()
