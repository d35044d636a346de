"""The tables of run.py: each job, the systems beside it and their settings."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gpu_traces
import loops
import quantized
import rates
import systems
import train
import trainer
from harness import Result
from runner import Row, Table
from train import Workload

#: Each system's label and role. Names that share a label are settings of one system.
SYSTEMS = {
    "twinmem": ("twinmem", "ours"),
    "adamw": ("twinmem", "ours"),
    "adamw8bit": ("twinmem, 8-bit state", "ours"),
    "compute": ("Forward and backward alone", "reference"),
    "resident": ("All resident, no limit", "reference"),
    "plain": ("Trainer with bf16 state, no limit", "reference"),
    "reflow": ("DeepSpeed Reflow", "peer"),
    "zero2": ("DeepSpeed ZeRO-2", "peer"),
    "zero3": ("DeepSpeed ZeRO-3", "peer"),
    "fsdp2": ("FSDP2's offload", "peer"),
    "roundpipe": ("RoundPipe, synchronous", "peer"),
    "bitsandbytes": ("bitsandbytes' AdamW8bit, no master", "peer"),
    "flashoptim": ("FlashOptim", "peer"),
    "torchao": ("torchao's offload, bf16 state, no clipping", "peer"),
    **dict.fromkeys(("blocks", "leaves", "leaves_waiting"), ("Group offloading", "peer")),
}
#: The settings in words, by a name with its number or by a flag.
SETTINGS = {
    "twinmem:0": "no CPU share",
    "reflow:1": "1 main core",
    "reflow:3": "3 main cores",
    "zero3:0.55": "55% offloaded",
    "zero3:0.75": "75% offloaded",
    "roundpipe:1": "whole batches",
    "roundpipe:2": "batches in 2 parts",
    "flashoptim:16": "no master",
    "flashoptim:24": "24-bit master",
    "release": "released after use",
    "offload_weights": "weights offloaded",
    "keep_attention": "attention not recomputed",
    "save_on_cpu": "`save_on_cpu`",
    "deepspeed_activations": "its own activation offloading",
    "trl": "TRL's activation offloading",
    "blocks": "blocks, with a stream",
    "leaves": "leaves, with a stream",
    "leaves_waiting": "leaves, with a stream, no `record_stream`",
}
#: For each length, about the seconds of a step of 1B with all resident.
LENGTHS = {8192: 0.2, 16384: 0.45, 32768: 1.2, 49152: 2.2, 65536: 3.5, 98304: 7, 131072: 12}


class Series(NamedTuple):
    """One setting at rising lengths, until it fails. One with no limit ends at `last_tokens`."""

    label: str
    name: str
    first_tokens: int
    #: The last length that is expected to fit, and the set-up of a row, are for the estimates.
    last_tokens: int
    setup_seconds: float


@dataclasses.dataclass(frozen=True)
class Options:
    tiny: bool
    #: Folders for the traces that are recorded, and for twinmem's timelines.
    traces: Path
    timelines: Path | None = None


def _row(
    name: str, measure: Callable[[], Result], seconds: float, packages: Collection[str] = ()
) -> Row:
    label, role = SYSTEMS[re.split("[:+]", name)[0]]
    setting = ", ".join(SETTINGS[part] for part in name.split("+") if part in SETTINGS)
    return Row(name, label, role, setting, measure, seconds, {*systems.packages(name), *packages})


def _train_row(options: Options, name: str, job: Workload, seconds: float) -> Row:
    if options.tiny:
        job = dataclasses.replace(
            job,
            shape="tiny",
            limit_gib=1,
            tokens=job.tokens // 32,
            sequence=job.sequence // 32,
            warmup_steps=4,
            timed_steps=5,
        )
    return _row(name, partial(train.measure, name, job), seconds, ["liger_kernel"] * job.liger)


def _steps(options: Options, job: Workload, seconds: Mapping[str, float]) -> Table:
    """`seconds` names the systems. Only fp32 state has a floor."""
    job = dataclasses.replace(job, timelines=options.timelines)
    state = "8-bit" if "adamw8bit" in seconds else "fp32"
    tokens = f"{job.micro_batches} micro-batches of " * (job.micro_batches > 1)
    tokens += f"{job.tokens // 1024}K tokens a step" + ", with Liger" * job.liger
    return Table(
        f"{job.shape} in {job.limit_gib} GiB, {state} state, {tokens}",
        [_train_row(options, name, job, each) for name, each in seconds.items()],
        floor=partial(rates.floor_seconds, job.limit_gib or 0) if state == "fp32" else None,
    )


def _series_rows(options: Options, series: Series) -> list[Row]:
    rows = []
    lengths = [tokens for tokens in LENGTHS if tokens >= series.first_tokens]
    failing = min(tokens for tokens in lengths if tokens > series.last_tokens)
    for tokens in lengths[:1] if options.tiny else lengths:
        # A long step hides the link whatever the CPU's share is, so that needs no tuning.
        warmup_steps = 12 if tokens < 32768 else 4
        job = Workload(
            "1B", 8, tokens, tokens, liger=True, warmup_steps=warmup_steps, timed_steps=5
        )
        seconds = series.setup_seconds * (tokens <= failing) + 9 * LENGTHS[tokens] * (
            tokens < failing
        )
        row = _train_row(options, series.name, job, seconds)
        if row.role != "reference" or tokens < failing:
            key = f"{series.name}@{tokens // 1024}K"
            rows.append(dataclasses.replace(row, key=key, system=series.label, tokens=tokens))
    return rows


def _lengths(options: Options, state: str, series: list[Series]) -> Table:
    rows = [row for each in series for row in _series_rows(options, each)]
    title = f"1B in 8 GiB, {state}, one sequence a step, with Liger"
    return Table(title, rows, "lengths", "long-context.png")


def _context(options: Options) -> Table:
    resident, deepspeed = "All resident, no limit", "DeepSpeed Reflow, activations offloaded"
    series = [
        Series("twinmem", "twinmem", 16384, 65536, 11),
        Series(resident, "resident", 16384, 65536, 4),
        Series(deepspeed, "reflow:1+release+save_on_cpu", 16384, 49152, 25),
        Series(resident, "resident+keep_attention", 16384, 65536, 5),
        Series(deepspeed, "reflow:1+offload_weights+deepspeed_activations", 49152, 49152, 28),
    ]
    return _lengths(options, "fp32 state", series)


def _context_8bit(options: Options) -> Table:
    trl = "TRL's activation offloading"
    series = [
        Series("twinmem, 8-bit state", "adamw8bit", 8192, 65536, 8),
        Series("All resident, bitsandbytes", "bitsandbytes", 8192, 16384, 7),
        Series(f"{trl}, bitsandbytes", "bitsandbytes+trl", 8192, 16384, 7),
        Series(f"{trl}, torchao (no clipping)", "torchao+release+trl", 16384, 49152, 14),
    ]
    return _lengths(options, "8-bit or bf16 state", series)


def _desktop(options: Options, job: Workload, seconds: Mapping[str, float]) -> Table:
    """The job on 8 cores, of which twinmem updates on 6 with AVX2, and with half of the link."""
    table = _steps(options, dataclasses.replace(job, cores=8, simd="avx2"), seconds)
    rows = [dataclasses.replace(row, half_link=True) for row in table.rows]
    ours = table.rows[0]
    rows.append(dataclasses.replace(ours, key="whole-link", system="twinmem with the whole link"))
    return Table(f"{table.title}, on 8 cores and half of the link", rows)


def _trainer(options: Options) -> Table:
    job = trainer.Workload("tiny", "cuda", 1, 64, 2, 5) if options.tiny else trainer.Workload()
    seconds = {"adamw": 45, "adamw8bit": 30, "plain": 17, "reflow:1": 80, "zero2": 95}
    rows = [_row(name, partial(trainer.measure, name, job), each) for name, each in seconds.items()]
    rows[3:] = [
        dataclasses.replace(row, system="Trainer with DeepSpeed's offload", setting=setting)
        for row, setting in zip(rows[3:], ("Reflow, 1 main core", "ZeRO-2"), strict=True)
    ]
    title = "The Trainer with 3B-wide in 22 GiB, two micro-batches of four padded rows a step"
    return Table(title, rows)


def _diffusion(options: Options) -> Table:
    sizes = loops.TINY if options.tiny else loops.Sizes()
    seconds = {"twinmem": 25, "resident": 10, "blocks": 35, "leaves": 35}
    return Table(
        "One pass of a FLUX-shaped 12B at 1,024 by 1,024, with model data in 6 GiB",
        [
            _row(name, partial(loops.denoise, name, sizes), each, ["diffusers"])
            for name, each in seconds.items()
        ],
    )


def _lora(options: Options) -> Table:
    packages = ["diffusers", "peft", "torchao"]
    seconds = {"twinmem": 55, "resident": 35, "leaves": 55, "leaves_waiting": 55}
    return Table(
        "LoRA on a FLUX-shaped 12B with int8 weights in 12 GiB, 4 images of 1,024 by 1,024 a step",
        [
            _row(name, partial(quantized.measure_flux, name, options.tiny), each, packages)
            for name, each in seconds.items()
        ],
    )


def _policies(options: Options) -> Table:
    rows = []
    for name, loop in gpu_traces.LOOPS.items():
        path = options.traces / f"{name}.json"
        record = partial(gpu_traces.record, loop.tiny() if options.tiny else loop, path)
        rows.append(Row(name, name, "ours", "", record, 35))
    return Table("Policies, predicted by replay of traces from a GPU", rows, "policies")


def all_tables(options: Options) -> dict[str, Table]:
    """A system's first setting is the one that is expected to be its best."""
    small, large = Workload("3B", 24), Workload("8B", 24, liger=True, warmup_steps=12)

    def plotted(job: Workload, seconds: Mapping[str, float]) -> Table:
        return dataclasses.replace(_steps(options, job, seconds), picture="step-times.png")

    def optional(job: Workload, seconds: Mapping[str, float]) -> Table:
        return dataclasses.replace(_steps(options, job, seconds), optional=True)

    ours = {"twinmem": 25, "compute": 10, "resident": 11}
    deepspeed = {"reflow:1": 55, "zero3:0.75": 55, "reflow:3": 55}
    others = {"fsdp2": 60, "roundpipe:1": 75, "roundpipe:2": 70}
    large_peers = ("reflow:1+release", "zero3+release", "fsdp2+release", "roundpipe:1")
    in_8_bits = {"bitsandbytes": 14, "flashoptim:24": 16, "torchao": 35, "flashoptim:16": 14}
    large_8_bits = {"bitsandbytes": 8, "flashoptim:24": 8, "torchao+release": 80}
    long = {"compute": 80, "twinmem:0": 90, "reflow:1+release+save_on_cpu": 140}
    return {
        "3B": plotted(small, ours | deepspeed | others),
        "8B": _steps(
            options, large, {"twinmem": 75, "compute": 14} | dict.fromkeys(large_peers, 60)
        ),
        "3B-8bit": plotted(small, {"adamw8bit": 14} | in_8_bits | {"torchao+release": 35}),
        "8B-8bit": plotted(large, {"adamw8bit": 40, "compute": 14} | large_8_bits),
        "context": _context(options),
        "context-8bit": _context_8bit(options),
        "trainer": _trainer(options),
        "diffusion": _diffusion(options),
        "lora": _lora(options),
        "3B-desktop": _desktop(options, small, {"twinmem": 45, "reflow:1": 75}),
        "8B-desktop": _desktop(options, large, {"adamw8bit": 60}),
        "policies": _policies(options),
        "3B-32K": optional(
            Workload("3B", 24, micro_batches=4), {"compute": 20, "twinmem": 50, "resident": 20}
        ),
        "7B-16K": optional(
            Workload("7B", 78, 16384), {"compute": 20, "twinmem": 50, "zero3:0.55": 100}
        ),
        "12B-8K": optional(Workload("12B", 78), {"compute": 17, "twinmem:0": 110}),
        "3B-64K": optional(Workload("3B-wide", 24, 65536, 65536, liger=True, warmup_steps=4), long),
    }
