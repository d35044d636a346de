"""Builds a model with its adapters, and gives it a dry run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings

import torch
from torch import nn

from twinmem._errors import InvalidArgumentError
from twinmem._tools.plan.dry_run import DryRun, Stretch
from twinmem._tools.plan.job import Pass
from twinmem._tools.plan.liger import liger_kernels
from twinmem._tools.plan.step import Weight
from twinmem._tools.plan.subject import Subject, first_line, head_of, library, on_meta_device

#: A dry run is most of a plan's time, and plans that differ only in their limits share it.
_KEPT_RUNS = 16


@dataclasses.dataclass(frozen=True)
class Observed:
    """What a dry run shows of the whole model."""

    weights: dict[str, Weight]
    fixed_bytes: int
    stretches: list[Stretch]
    parameters: int
    trained_parameters: int
    #: The width of the logits, or zero for a model that makes none.
    vocabulary: int


def _add_adapters(model: nn.Module, rank: int, targets: tuple[str, ...]) -> None:
    peft = library("peft")
    config = peft.LoraConfig(r=rank, target_modules=list(targets) or "all-linear")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            peft.get_peft_model(model, config, low_cpu_mem_usage=True)
    except ValueError as error:
        raise InvalidArgumentError(f"PEFT cannot add these adapters. {first_line(error)}") from None


@functools.lru_cache(_KEPT_RUNS)
def observe(subject: Subject, one: Pass, gives_up: bool) -> Observed:
    with subject.without_weights():
        with on_meta_device():
            model = subject.build(one.checkpointing)
        if one.lora:
            _add_adapters(model, one.lora, one.lora_targets)
        stored = one.quantization.stored_bytes(model) if one.quantization else {}
        run = DryRun(model, one.gpu, stored, gives_up)
        with liger_kernels(run, model) if one.liger else contextlib.nullcontext():
            subject.train(run, model, one.tokens // one.sequence, one.sequence, one.fused_loss)
    weights = {
        name: Weight(each.numel(), each.dtype, stored.get(name, each.nbytes))
        for name, each in model.named_parameters()
        if each.numel()
    }
    weights |= {
        name: Weight(count, torch.bfloat16, 2 * count) for name, count in subject.companions
    }
    fixed_bytes = sum(buffer.nbytes for buffer in model.buffers())
    if one.quantization and one.quantization.in_buffers:
        fixed_bytes += sum(weights.pop(name).nbytes for name in stored)
    head = head_of(model)
    return Observed(
        weights,
        fixed_bytes,
        run.stretches,
        sum(each.numel() for each in model.parameters()),
        sum(each.numel() for each in model.parameters() if each.requires_grad),
        0 if head is None else head.weight.shape[0],
    )
