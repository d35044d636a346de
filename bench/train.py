"""Trains one Llama shape with several systems, each in a process of its own."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import os
import time
from pathlib import Path

import torch

import harness
import shapes
import systems
import timeline
from harness import Result, in_own_process, report, seconds_per_call, steady_seconds_of_calls
from twinmem import _core

#: The first steps repeat one batch, so that the loss falls fast and shows whether the systems
#: train alike. Fresh random tokens would keep it level. Every later step has a batch of its own.
LOSS_STEPS = 3
LEAST_TIMED_STEPS, MOST_TIMED_STEPS = 5, 20
TIMED_SECONDS = 6


@dataclasses.dataclass(frozen=True)
class Workload:
    shape: str
    limit_gib: float | None = None
    tokens: int = 8192
    sequence: int = shapes.SEQUENCE
    micro_batches: int = 1
    checkpointing: bool = True
    liger: bool = False
    warmup_steps: int = 50
    timed_steps: int | None = None
    cores: int | None = None
    simd: str | None = None
    timelines: Path | None = None


def _limit_cpu(options: Workload) -> None:
    if options.cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
        torch.set_num_threads(options.cores)
    if options.simd:
        _core.limit_simd(options.simd)


def _fresh_batches(options: Workload, steps: int) -> list[list[torch.Tensor]]:
    """They go to the GPU ahead, since a copy from pageable memory would make each step wait."""
    return [
        shapes.batches(options.micro_batches, options.tokens, sequence=options.sequence, seed=seed)
        for seed in range(1, steps + 1)
    ]


def measure(system: str, options: Workload) -> Result:
    _limit_cpu(options)
    harness.use_expandable_segments()
    model = shapes.llama(
        options.shape,
        sequence=options.sequence,
        checkpointing=options.checkpointing,
        liger=options.liger,
    )
    count = sum(weight.numel() for weight in model.parameters())
    most_steps = options.warmup_steps + 1 + (options.timed_steps or MOST_TIMED_STEPS)
    first, *later = _fresh_batches(options, 1 + most_steps + timeline.STEPS)
    limit_bytes = int(options.limit_gib * 2**30) if options.limit_gib else None
    torch.cuda.synchronize()
    start = time.perf_counter()
    contender = systems.by_name(system)(model, limit_bytes, options.micro_batches)
    coming = iter(later)

    def step() -> None:
        contender.step(next(coming))

    losses: list[float] = []
    first_seconds = [
        seconds_per_call(lambda: losses.append(contender.step(first).item()), 1)
        for _ in range(min(LOSS_STEPS, options.warmup_steps))
    ]
    setup_seconds = time.perf_counter() - start
    warmup_steps = len(first_seconds)
    while warmup_steps < options.warmup_steps and contender.warming():
        step()
        warmup_steps += 1
    torch.cuda.synchronize()
    warmup_seconds = time.perf_counter() - start
    torch.cuda.reset_peak_memory_stats()
    retries = torch.cuda.memory_stats()["num_alloc_retries"]
    steps = round(TIMED_SECONDS / first_seconds[-1])
    steps = options.timed_steps or min(max(LEAST_TIMED_STEPS, steps), MOST_TIMED_STEPS)
    # The first step after a wait finds the CPU's updates done. That counts unless steps are long.
    skipped = 1 if first_seconds[-1] < TIMED_SECONDS else 0
    result = harness.summary(steady_seconds_of_calls(step, skipped + steps)[skipped:])
    result |= {
        "options": dataclasses.asdict(options) | {"timelines": None},
        "parameters": count,
        "timed_steps": steps,
        "first_seconds": [round(each, 4) for each in first_seconds],
        "tokens_per_second": options.tokens * options.micro_batches / result["step_seconds"],
        "losses": losses,
        "setup_seconds": setup_seconds,
        "warmup_seconds": warmup_seconds,
        "warmup_steps": warmup_steps,
        "allocator_retries": torch.cuda.memory_stats()["num_alloc_retries"] - retries,
    } | contender.details()
    if options.timelines and system.startswith("twinmem"):
        name = f"{options.shape}-{options.tokens * options.micro_batches // 1024}K.json"
        (options.timelines / name).write_text(json.dumps(timeline.record(step)))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("systems", nargs="+", help=systems.NAMES)
    parser.add_argument("--shape", choices=shapes.SHAPES, default="3B")
    parser.add_argument("--limit-gib", type=float, help="the cap on PyTorch's allocator")
    parser.add_argument("--tokens", type=int, default=8192, help="in each micro-batch")
    parser.add_argument("--micro-batches", type=int, default=1)
    parser.add_argument("--sequence", type=int, default=shapes.SEQUENCE, help="its length")
    parser.add_argument("--no-checkpointing", dest="checkpointing", action="store_false")
    parser.add_argument("--liger", action="store_true", help="use Liger's fused kernels and loss")
    parser.add_argument("--warmup-steps", type=int, default=50, help="the most, of at least 1")
    parser.add_argument("--timed-steps", type=int, help="by default, those of about 6 seconds")
    parser.add_argument("--cores", type=int, help="use only so many; twinmem updates on two fewer")
    parser.add_argument("--simd", choices=("avx2", "portable"), help="for twinmem's CPU updates")
    parser.add_argument("--timelines", type=Path, help="a folder for twinmem's GPU timelines")
    options = vars(parser.parse_args())
    names, workload = options.pop("systems"), Workload(**options)
    for system in names:
        systems.by_name(system)
    for system in names:
        result = in_own_process(functools.partial(measure, system, workload))
        report(
            "train",
            {"workload": workload.shape, "tokens": workload.tokens, "system": system} | result,
        )


if __name__ == "__main__":
    main()
