"""The names of the systems that train.py runs, such as "reflow:1+release+save_on_cpu"."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

import contenders
import peers
import twinmem
from contenders import Contender

Factory = Callable[[nn.Module, int | None, int], Contender]
NAMES = (
    "NAME[:NUMBER][+FLAG...]. The names: compute, resident, no_runtime, gemini, twinmem_fsdp2; "
    "each with [:CPU_SHARE]: twinmem, adamw8bit, bf16_moments, resident_activations, save_on_cpu; "
    "the peers: fsdp2, zero2, zero3[:CPU_RATIO], reflow[:MAIN_CORES], roundpipe[:PARTS], "
    "bitsandbytes, flashoptim[:MASTER_BITS], torchao. The flags: release (weights after their use, "
    "or torchao's gradients), offload_weights (DeepSpeed's), keep_attention, and for activations "
    "save_on_cpu, trl or deepspeed_activations"
)
#: Each makes a context that offloads the activations of a step.
OFFLOADING: dict[str, Callable[[nn.Module], Any]] = {
    "save_on_cpu": lambda _: torch.autograd.graph.save_on_cpu(pin_memory=True),
    "trl": peers.trl_offloading,
    "deepspeed_activations": peers.deepspeed_offloading,
}
FLAGS = {"release", "offload_weights", "keep_attention", *OFFLOADING}
#: The packages that a name or a flag needs beyond twinmem and transformers.
PACKAGES = {
    **dict.fromkeys(("zero2", "zero3", "reflow", "deepspeed_activations"), "deepspeed"),
    **dict.fromkeys(("trl", "keep_attention"), "trl"),
    **{name: name for name in ("roundpipe", "bitsandbytes", "flashoptim", "torchao")},
}


def _parts(name: str) -> tuple[str, str, list[str]]:
    head, *flags = name.split("+")
    system, _, number = head.partition(":")
    return system, number, flags


def packages(name: str) -> set[str]:
    system, _, flags = _parts(name)
    return {PACKAGES[word] for word in (system, *flags) if word in PACKAGES}


def _with_flags(factory: Factory, flags: list[str]) -> Factory:
    def make(model: nn.Module, limit_bytes: int | None, micro_batches: int) -> Contender:
        if "keep_attention" in flags:
            peers.keep_attention(model)
        contender = factory(model, limit_bytes, micro_batches)
        offloading = next((OFFLOADING[flag](model) for flag in flags if flag in OFFLOADING), None)
        if offloading is None:
            return contender

        def step(batches: list[torch.Tensor]) -> torch.Tensor:
            with offloading:
                return contender.step(batches)

        return dataclasses.replace(contender, step=step)

    return make


def by_name(name: str) -> Factory:
    system, number, flags = _parts(name)
    release = "release" in flags
    weights = {"release": release, "offload_weights": "offload_weights" in flags}
    twin = partial(contenders.managed, cpu_share=float(number) if number else "auto")
    whole = int(float(number)) if number else None
    factories: dict[str, Factory] = {
        "compute": contenders.compute_only,
        "resident": contenders.resident,
        "no_runtime": contenders.no_runtime,
        "twinmem": twin,
        "bf16_moments": partial(
            twin, optimizer_class=partial(twinmem.optim.AdamW, moments_dtype=torch.bfloat16)
        ),
        "adamw8bit": partial(twin, optimizer_class=twinmem.optim.AdamW8bit),
        "resident_activations": partial(twin, activations="resident"),
        "save_on_cpu": _with_flags(partial(twin, activations="resident"), ["save_on_cpu"]),
        "gemini": partial(contenders.managed, policy="gemini", cpu_share=0.0),
        "twinmem_fsdp2": contenders.twinmem_fsdp2,
        "fsdp2": partial(peers.fsdp2, release=release),
        "zero2": partial(peers.deepspeed, settings=peers.zero(2)),
        "zero3": partial(peers.deepspeed, settings=peers.zero(3, float(number or 1), **weights)),
        # Without a number, each has its library's default.
        "reflow": partial(peers.deepspeed, settings=peers.reflow(whole or 3, **weights)),
        "roundpipe": partial(peers.roundpipe, parts=whole or 2),
        "flashoptim": partial(peers.flashoptim, master_bits=whole or 24),
        "bitsandbytes": peers.bitsandbytes,
        "torchao": partial(peers.torchao, release=release),
    }
    if system not in factories or not FLAGS.issuperset(flags):
        raise ValueError(f"{name} is not of the form {NAMES}")
    return _with_flags(factories[system], flags)
