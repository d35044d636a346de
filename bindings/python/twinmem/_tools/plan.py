"""Whether a model will fit and how fast it will train, from its config alone."""

from __future__ import annotations

import copy
import dataclasses
import math
import os
from typing import Any, Literal

from twinmem import _core
from twinmem._core import Trace, format_bytes
from twinmem._errors import InvalidArgumentError
from twinmem._report.diagnosis import format_seconds, homes_text
from twinmem._tools.dry_run import Gpu
from twinmem._tools.hub_models import build_model, check_fields, dry_run, load_config
from twinmem._tools.longest_sequence import longest_sequence
from twinmem._tools.planned_step import (
    Workload,
    least_limit,
    needs,
    predict,
    tune,
    with_kept_results,
)
from twinmem._tools.rules import OptimizerName, rule_of
from twinmem._traces import Size

__all__ = ["Plan", "plan"]

_DEFAULT_SEQUENCE = 2048
_MOST_MICRO_BATCHES = 1024


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `plan` predicts. If the device is too small, the step's figures are None."""

    model: str
    parameters: int
    tokens: int
    sequence: int
    micro_batches: int
    memory_limit: int
    host_limit: int | None
    fits: bool
    least_device_bytes: int
    least_host_bytes: int
    non_model_bytes: int
    cpu_share: float | None = None
    homes: dict[str, dict[str, int]] | None = None
    h2d_bytes: int | None = None
    d2h_bytes: int | None = None
    move_volume: int | None = None
    peak_device_bytes: int | None = None
    stall_seconds: float | None = None
    step_seconds: float | None = None
    bottleneck: str | None = None
    trace: Trace | None = dataclasses.field(default=None, repr=False, compare=False)
    fused_loss: bool = False
    #: The longest that one sequence, as the only one of its micro-batch, can be within the limits.
    longest_sequence: int = 0
    #: The fp32 logits of one micro-batch, or zero with a fused loss.
    logits_bytes: int = 0
    #: The activations that go to the host in a step, and the results that are kept in one.
    offloaded_bytes: int | None = None
    kept_bytes: int | None = None
    optimizer: str = "adamw"

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "trace"}

    def __str__(self) -> str:
        step = f"{self.tokens:,} tokens in sequences of {self.sequence:,}"
        if self.micro_batches > 1:
            step = f"{self.micro_batches} micro-batches of {step}"
        if self.step_seconds is None:
            verdict = (
                f"It does not fit in {format_bytes(self.memory_limit)}. Use fewer tokens a batch, "
                "or raise the limit."
            )
            # The loss holds the logits in fp32, and then as much again for their gradient.
            if 4 * self.logits_bytes > self.least_device_bytes:
                verdict += (
                    f" The logits alone take {format_bytes(self.logits_bytes)}, and the loss needs "
                    "several copies. A fused loss, such as Liger's, avoids them: plan it with "
                    "--fused-loss."
                )
        elif not self.fits:
            verdict = f"It does not fit: the host limit is {format_bytes(self.host_limit or 0)}."
            if self.optimizer == "adamw":
                verdict += " With --optimizer adamw8bit the model data is half as large."
        else:
            verdict = f"It fits in {format_bytes(self.memory_limit)}."
        lines = [
            f"{self.model}: {self.parameters:,} parameters, {step}",
            verdict,
            "",
            f"Least device memory  {format_bytes(self.least_device_bytes)}",
            f"Least host memory    {format_bytes(self.least_host_bytes)}",
            f"Activations          {format_bytes(self.non_model_bytes)} at their peak",
            f"Longest sequence     about {self.longest_sequence:,} tokens",
        ]
        if self.step_seconds is not None and self.homes is not None:
            stall, rate = (
                self.stall_seconds or 0,
                self.tokens * self.micro_batches / self.step_seconds,
            )
            lines += [
                f"Peak device memory   {format_bytes(self.peak_device_bytes or 0)}",
                f"Moved each step      {format_bytes(self.h2d_bytes or 0)} to the device, "
                f"{format_bytes(self.d2h_bytes or 0)} to the host",
                f"Activations moved    {format_bytes(self.offloaded_bytes or 0)} each way",
                f"Results kept         {format_bytes(self.kept_bytes or 0)}",
                f"Step                 {format_seconds(self.step_seconds)} "
                f"({format_seconds(self.step_seconds - stall)} of compute, "
                f"{format_seconds(stall)} of stalls), {rate:,.0f} tokens/s",
                f"Updates on the CPU   {self.cpu_share:.0%}",
                f"Bound by             {self.bottleneck}",
                "",
                homes_text(self.homes),
            ]
        return "\n".join(lines)


def _bytes(size: Size, name: str) -> int:
    parsed = _core.size_bytes(size, name, None)
    if parsed is None:
        raise InvalidArgumentError(f"{name} must be a size such as 24GiB here, not a fraction")
    return parsed


def _sequence_for(tokens: int, sequence: int | None, config: Any) -> int:
    if sequence is None:
        longest = (
            getattr(config.get_text_config(), "max_position_embeddings", None) or _DEFAULT_SEQUENCE
        )
        most = min(tokens, longest, _DEFAULT_SEQUENCE)
        fitting = [length for length in range(most, most // 2, -1) if tokens % length == 0]
        sequence = fitting[0] if fitting else most
    if tokens % sequence:
        raise InvalidArgumentError(
            f"{tokens} tokens are no whole number of sequences of {sequence}. Give the sequence "
            "length"
        )
    return sequence


def plan(
    model: str | os.PathLike[str] | Any,
    memory_limit: Size,
    tokens: int,
    *,
    sequence: int | None = None,
    micro_batches: int = 1,
    checkpointing: bool = True,
    fused_loss: bool = False,
    optimizer: OptimizerName = "adamw",
    host_limit: Size | None = None,
    cpu_share: float | Literal["auto"] = "auto",
    bytes_per_second: float = 45e9,
    tflops: float = 750,
    memory_bytes_per_second: float = 3e12,
    cpu_elements_per_second: float = 3.5e9,
) -> Plan:
    """Predicts full training in bf16 with one of twinmem's optimizers, with no weights and no GPU.

    The defaults of the rates are those of an H100 in a host with 16 cores.

    Args:
        model: A Hugging Face name, a folder, a config file or a config object.
        memory_limit: As in `manage`, but no fraction.
        tokens: In each micro-batch.
        sequence: Its length. By default 2,048, or less if the model or `tokens` need that.
        micro_batches: Forward and backward passes in a step.
        checkpointing: Whether each block's activations are recomputed in backward.
        fused_loss: Whether the loss is computed without the whole logits, as by Liger's kernels.
        optimizer: "adamw" for `twinmem.optim.AdamW`, or "adamw8bit" for `AdamW8bit`.
        host_limit: The host memory that there is.
        cpu_share: As in `twinmem.optim.AdamW`.
        bytes_per_second: The link's rate each way, with both busy.
        tflops: What the GPU reaches in a large bf16 matrix product.
        memory_bytes_per_second: What the GPU's own memory reaches.
        cpu_elements_per_second: How many parameters the CPU updates while the link is busy.
    """
    for name, count, most in (
        ("tokens", tokens, 2**30),
        ("sequence", 1 if sequence is None else sequence, 2**30),
        ("micro_batches", micro_batches, _MOST_MICRO_BATCHES),
    ):
        if not isinstance(count, int) or not 1 <= count <= most:
            raise InvalidArgumentError(
                f"{name} must be a whole number from 1 to {most:,}, not {count!r}"
            )
    for name, rate in (
        ("bytes_per_second", bytes_per_second),
        ("tflops", tflops),
        ("memory_bytes_per_second", memory_bytes_per_second),
        ("cpu_elements_per_second", cpu_elements_per_second),
    ):
        if not 0 < rate < math.inf:
            raise InvalidArgumentError(f"{name} must be above zero, not {rate!r}")
    if cpu_share != "auto" and not (isinstance(cpu_share, (int, float)) and 0 <= cpu_share <= 1):
        raise InvalidArgumentError(f'cpu_share is in [0, 1] or "auto", not {cpu_share!r}')
    rule = rule_of(optimizer)
    limit = _bytes(memory_limit, "memory_limit")
    host = None if host_limit is None else _bytes(host_limit, "host_limit")
    if isinstance(model, (str, os.PathLike)):
        config = load_config(model)
    elif hasattr(model, "model_type"):
        config = copy.deepcopy(model)
    else:
        raise InvalidArgumentError(
            f"expected a name, a path or a config, not {type(model).__name__}"
        )
    check_fields(config.to_dict())
    sequence = _sequence_for(tokens, sequence, config)
    gpu = Gpu(tflops * 1e12, memory_bytes_per_second)
    module = build_model(config, checkpointing)
    stretches = dry_run(module, tokens // sequence, sequence, fused_loss, gpu)
    vocabulary = getattr(config.get_text_config(), "vocab_size", 0)
    weights = {name: weight for name, weight in module.named_parameters() if weight.numel()}
    fixed_bytes = sum(buffer.nbytes for buffer in module.buffers())

    work = Workload(
        weights,
        fixed_bytes,
        stretches,
        micro_batches,
        gpu,
        bytes_per_second,
        cpu_elements_per_second,
        rule,
    )
    least = least_limit(work)
    # Where the device is too small, the host's need is given for the least device that would do.
    share = 0 if cpu_share == "auto" else cpu_share
    leanest = step = predict(work, max(limit, least), share)
    keeping = with_kept_results(work, limit, host)
    if limit >= least and keeping.kept:
        step = predict(keeping, limit, share)
    if cpu_share == "auto" and limit >= least:
        tuned = tune(keeping, limit, step)
        # The optimizer keeps its updates on the device when the host has no room for them.
        step = tuned if host is None or host >= tuned.host_bytes else step
    return Plan(
        model=type(module).__name__,
        parameters=sum(weight.numel() for weight in weights.values()),
        tokens=tokens,
        sequence=sequence,
        micro_batches=micro_batches,
        memory_limit=limit,
        host_limit=host,
        fits=limit >= least and (host is None or host >= leanest.host_bytes),
        least_device_bytes=least,
        least_host_bytes=leanest.host_bytes,
        non_model_bytes=needs(work).non_model_bytes,
        fused_loss=fused_loss,
        optimizer=optimizer,
        longest_sequence=longest_sequence(module, work, tokens, fused_loss, limit, host),
        logits_bytes=0 if fused_loss else 4 * tokens * vocabulary,
        **(step.figures if limit >= least else {}),
    )
