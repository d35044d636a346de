"""The function `plan`."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from twinmem import _core
from twinmem._core import format_bytes
from twinmem._report.disk import DISK
from twinmem._tools.plan.answer import Plan
from twinmem._tools.plan.configs import subject_of
from twinmem._tools.plan.disk import Disk, DiskTraffic
from twinmem._tools.plan.host_copies import PROCESS_BYTES, peak_pinned_bytes
from twinmem._tools.plan.job import Options
from twinmem._tools.plan.longest_sequence import longest_sequence
from twinmem._tools.plan.quantization import QuantizationName
from twinmem._tools.plan.remedies import remedies
from twinmem._tools.plan.step import predict, tune, warm_up, with_kept_results
from twinmem._tools.plan.trial import Trial
from twinmem._tools.rules import OptimizerName
from twinmem._traces import PathLike, Size


def _with_disk(figures: dict[str, Any], traffic: DiskTraffic, disk: Disk) -> dict[str, Any]:
    seconds = (traffic.read_bytes + traffic.written_bytes) / disk.bytes_per_second
    waits = max(seconds - figures["step_seconds"], 0)
    return figures | {
        "least_disk_bytes": traffic.room_bytes,
        "disk_read_bytes": traffic.read_bytes,
        "disk_written_bytes": traffic.written_bytes,
        "step_seconds": figures["step_seconds"] + waits,
        "stall_seconds": figures["stall_seconds"] + waits,
        "bottleneck": DISK if waits else figures["bottleneck"],
    }


def _step_figures(trial: Trial) -> dict[str, Any]:
    """The fields of a `Plan` that describe a run, on a device that suffices."""
    gpus, limit = trial.options.gpus, trial.limit
    host = None if trial.host_limit is None else trial.host_limit // gpus
    keeping = with_kept_results(trial.work, trial.needs, limit, host)
    steps = [predict(keeping, limit, trial.first_cpu_share) if keeping.kept else trial.leanest]
    if trial.options.cpu_share == "auto":
        tried = tune(keeping, limit, steps[0])
        # The optimizer keeps its updates on the device when the host has no room for them.
        steps = tried if host is None or host >= tried[-1].host_bytes else steps
    start = warm_up(trial.work, trial.needs, limit, host, steps[0].figures["cpu_share"])
    plans = [step.host_copies for step in steps]
    pinned = gpus * peak_pinned_bytes(start, plans, not trial.options.built_on_gpu)
    if trial.host_limit is not None:
        # Copies that are merely useful give way.
        pinned = max(min(pinned, trial.host_limit), gpus * trial.leanest.host_bytes)
    figures = steps[-1].figures
    if trial.disk is not None and (traffic := trial.disk_traffic) is not None:
        pinned, figures = (
            trial.host_limit or 0,
            _with_disk(trial.leanest.figures, traffic, trial.disk),
        )
    ram = max(pinned, trial.building_bytes) + gpus * PROCESS_BYTES
    return figures | {"peak_host_bytes": pinned, "peak_ram_bytes": ram}


def _length_caveat(trial: Trial) -> str:
    subject, sequence = trial.subject, trial.each_pass.sequence
    if sequence <= subject.stated_positions:
        return ""
    return (
        f"Sequences of {sequence:,} are beyond the model's maximum of "
        f"{subject.stated_positions:,} positions, so the plan assumes that you extend "
        f"{'its table of positions' if sequence > subject.most_positions else 'its context'}."
    )


def _assumptions(trial: Trial) -> Iterator[str]:
    one, options, card = trial.each_pass, trial.options, trial.card
    given = options.tflops or options.memory_bytes_per_second or options.bytes_per_second
    yield (
        f"GPU: {card.name}{' by default' if options.gpu is None else ''}"
        f"{', but for the rates given' if given else ''}: {card.flops_per_second / 1e12:.0f} "
        f"TFLOPS, memory at {card.memory_bytes_per_second / 1e12:.1f} TB/s and a link of "
        f"{card.link_bytes_per_second / 1e9:.0f} GB/s."
    )
    if options.host_limit == "auto":
        yield f"Host: this machine, which can spare {format_bytes(trial.host_limit or 0)} now."
    elif options.host_limit is None:
        yield "Host: its memory is not checked."
    if trial.disk is not None:
        yield (
            f"Disk: {format_bytes(trial.disk.room_bytes)} at "
            f"{trial.disk.bytes_per_second / 1e9:.1f} GB/s, with the least possible traffic."
            + (" Frozen weights come by weights=." if one.lora else "")
        )
    if one.lora:
        weights = one.quantization.name if one.quantization else "bf16"
        yield (
            f"Training: LoRA of rank {one.lora}, with {trial.observed.trained_parameters:,} "
            f"parameters, on frozen {weights} weights."
        )
    if one.quantization and one.quantization.in_buffers:
        yield "Those weights are buffers, which stay on the device."
    yield from trial.subject.notes
    if caveat := _length_caveat(trial):
        yield caveat


def plan(
    model: str | os.PathLike[str] | Any,
    memory_limit: Size | None = None,
    tokens: int | None = None,
    *,
    sequence: int | None = None,
    micro_batches: int = 1,
    checkpointing: bool = True,
    fused_loss: bool = False,
    liger: bool = False,
    optimizer: OptimizerName = "adamw",
    lora: int | None = None,
    lora_targets: Sequence[str] | None = None,
    quantization: QuantizationName | None = None,
    gpu: str | None = None,
    gpus: int = 1,
    host_limit: Size | None = "auto",
    built_on_gpu: bool = False,
    cpu_share: float | Literal["auto"] = "auto",
    bytes_per_second: float | None = None,
    tflops: float | None = None,
    memory_bytes_per_second: float | None = None,
    cpu_elements_per_second: float | None = None,
    disk: PathLike | None = None,
    disk_limit: Size | None = None,
    disk_bytes_per_second: float | None = None,
) -> Plan:
    """Predicts training in bf16 with one of twinmem's optimizers, with no weights and no GPU.

    Args:
        model: A Hugging Face name, a folder, a config file or a config, of transformers or
            diffusers.
        memory_limit: As in `manage`, but no fraction. By default, all that the GPU has to give.
        tokens: In each micro-batch of each GPU. By default, one sequence.
        sequence: Its length. By default 2,048, or less if the model or `tokens` need that. For a
            diffusion model it is the tokens of one image.
        micro_batches: Forward and backward passes in a step.
        checkpointing: Whether each block's activations are recomputed in backward.
        fused_loss: Whether the loss is computed without the whole logits.
        liger: Whether Liger's kernels compute the loss, the norms, the MLPs' gates and the rotary
            embedding.
        optimizer: "adamw" for `twinmem.optim.AdamW`, or "adamw8bit" for `AdamW8bit`.
        lora: The rank of PEFT's adapters, which are then all that trains.
        lora_targets: The names of the layers that get adapters. By default, all linear layers.
        quantization: The format of the frozen weights, in place of the config's.
        gpu: The name of a card, such as "rtx4090". By default, the rates are an H100's.
        gpus: How many GPUs of one host shard the model.
        host_limit: The host memory that all of them may pin. "auto" is what this machine can spare
            now, and None leaves the host unchecked.
        built_on_gpu: Whether the model is on the GPU before `manage`, and not in RAM.
        cpu_share: As in `twinmem.optim.AdamW`.
        bytes_per_second: The link's rate each way, with both busy.
        tflops: What the GPU reaches in a large bf16 matrix product.
        memory_bytes_per_second: What the GPU's own memory reaches.
        cpu_elements_per_second: How many parameters the CPU updates while the link is busy.
        disk: A folder for what the host cannot hold. Its free space and its rate are measured.
        disk_limit: The room on such a disk. It needs no folder, but takes no fraction.
        disk_bytes_per_second: That disk's rate. By default the measured one, or 2 GB/s.
    """
    options = Options(**{name: value for name, value in locals().items() if name != "model"})
    trial = Trial(subject_of(model), options, _core.ArenaForecast.room_bytes())
    one, observed, longest = trial.each_pass, trial.observed, longest_sequence(trial)
    return Plan(
        model=trial.subject.name,
        parameters=observed.parameters,
        trained_parameters=observed.trained_parameters,
        tokens=one.tokens,
        sequence=one.sequence,
        micro_batches=micro_batches,
        memory_limit=trial.limit,
        host_limit=trial.host_limit,
        fits=trial.fits,
        least_device_bytes=trial.least_device_bytes,
        least_host_bytes=trial.least_host_bytes,
        non_model_bytes=trial.needs.non_model_bytes,
        fused_loss=one.fused_loss,
        liger=liger,
        optimizer=optimizer,
        lora=one.lora,
        quantization=one.quantization.name if one.quantization else None,
        gpu=trial.card.name,
        gpus=gpus,
        assumptions=[*_assumptions(trial), *longest.notes],
        _caveat=_length_caveat(trial),
        longest_sequence=longest.tokens,
        logits_bytes=0 if one.fused_loss else 4 * one.tokens * observed.vocabulary,
        # A new trial holds none of the traces that this one has made.
        _find_remedies=functools.partial(remedies, trial.changed()),
        **(_step_figures(trial) if trial.fits_device else {}),
    )
