"""Times loops that do not repeat, each beside its baseline and in a process of its own."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import itertools
import random
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import contenders
import harness
import peers
import shapes
import twinmem
from harness import Result, in_own_process, report, seconds_per_call, steady_seconds_of_calls
from twinmem import _core

GIB = 2**30
Batches = list[torch.Tensor]
Runs = dict[str, Callable[[], Result]]


@dataclasses.dataclass(frozen=True)
class Sizes:
    trained: str = "3B"
    limit_bytes: int = 24 * GIB
    tokens: int = 4096
    decoded: str = "8B"
    decoded_limit_bytes: int = 8 * GIB
    fitting: str = "1B"
    flux: str = "12B"
    flux_limit_bytes: int = 6 * GIB
    #: The fixed shares that the automatic one is compared with.
    shares: tuple[float, ...] = (0.3, 0.38, 0.46)


TINY = Sizes("tiny", GIB, 256, "tiny", 10**7, "tiny", "tiny", 10**6, (0.3,))


def _train(sizes: Sizes, steps: list[Batches], untimed: int, share: Any = "auto") -> Result:
    model = shapes.llama(sizes.trained)
    optimizer = twinmem.optim.AdamW(
        model.parameters(),
        lr=contenders.LR,
        max_grad_norm=contenders.MAX_GRAD_NORM,
        cpu_share=share,
    )
    runtime = twinmem.manage(model, optimizer, memory_limit=sizes.limit_bytes)
    coming = iter([[batch.to(runtime.device) for batch in step] for step in steps])
    each = steady_seconds_of_calls(
        lambda: contenders.train_step(model, optimizer, next(coming)), len(steps)
    )
    history = runtime.history
    return {
        "step_seconds": statistics.fmean(each[untimed:]),
        "each_seconds": [round(seconds, 3) for seconds in each],
        "h2d_gb": [round(stats.h2d_bytes / 1e9, 1) for stats in history],
        "stall_seconds": [round(stats.stall_seconds, 2) for stats in history],
        "cpu_shares": [round(stats.cpu_share, 2) for stats in history],
        "steady": "".join(str(int(stats.steady)) for stats in history),
        "allocator_retries": torch.cuda.memory_stats()["num_alloc_retries"],
    }


def counts(sizes: Sizes) -> Runs:
    """The timed steps of both loops have the same tokens."""
    draw = random.Random(0)
    at_random = [*draw.sample([1, 2, 3] * 4, 12), *draw.sample([1, 2, 3] * 5, 15)]

    def run(numbers: list[int], untimed: int) -> Result:
        steps = [shapes.batches(number, sizes.tokens, "cpu") for number in numbers]
        return _train(sizes, steps, untimed) | {"micro_batches": numbers}

    return {"random": lambda: run(at_random, 12), "always 2": lambda: run([2] * 16, 10)}


def rows(sizes: Sizes) -> Runs:
    """cuDNN's attention plans anew for each length, so it is off."""
    draw = random.Random(0)
    lengths = [draw.randint(sizes.tokens // 8, sizes.tokens // 2) for _ in range(12)]

    def run(share: Any, untimed: int) -> Result:
        steps = [
            shapes.batches(1, 4 * length, "cpu", length) for length in lengths[:untimed] + lengths
        ]
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            return _train(sizes, steps, untimed, share) | {"lengths": lengths}

    return {
        f"share {share}": functools.partial(run, share, 10) for share in ("auto", *sizes.shares)
    }


def settling(sizes: Sizes) -> Runs:
    return {"twinmem": lambda: _train(sizes, [shapes.batches(1, 2 * sizes.tokens, "cpu")] * 20, 14)}


def _manage_beside_link(model: nn.Module, limit_bytes: int) -> Result:
    """The link needs `link_seconds` in each pass for the weights that do not fit."""
    rate = _core.measure_link(twinmem.Device("auto"), 256 << 20)["h2d_bytes_per_second"]
    missing_bytes = sum(weight.nbytes for weight in model.parameters()) - limit_bytes
    twinmem.manage(model, model_data_limit=limit_bytes)
    return {"link_seconds": missing_bytes / rate}


def _seconds_per_token(model: Any, tokens: int) -> float:
    prompt = torch.ones(1, 16, dtype=torch.long, device=model.device)
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "use_cache": True}
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return seconds_per_call(lambda: model.generate(prompt, **options), 1) / tokens


def decoding(sizes: Sizes) -> Runs:
    def run() -> Result:
        model = shapes.llama(sizes.decoded, checkpointing=False).eval()
        link = _manage_beside_link(model, sizes.decoded_limit_bytes)
        return link | {"pass_seconds": [_seconds_per_token(model, count) for count in (8, 16)][-1]}

    return {"twinmem": run}


def decoding_when_all_fits(sizes: Sizes) -> Runs:
    """The two models take turns, and each gets the median of its times."""

    def run() -> Result:
        plain, model = (shapes.llama(sizes.fitting, checkpointing=False).eval() for _ in range(2))

        def timed(each: nn.Module) -> float:
            return [_seconds_per_token(each, tokens) for tokens in (24, 32)][-1]

        times: dict[str, list[float]] = {"plain_seconds": [], "pass_seconds": []}
        for _ in range(5):
            times["plain_seconds"].append(timed(plain))
            with twinmem.manage(model):
                times["pass_seconds"].append(timed(model))
        return {name: statistics.median(each) for name, each in times.items()}

    return {"twinmem": run}


def denoise(system: str, sizes: Sizes) -> Result:
    """Passes of a FLUX shape: "twinmem", "resident" or one of `peers.GROUP_OFFLOADING`."""
    # diffusers imports torchao if it is installed, which must wait until after the fork.
    import diffusion_shapes

    harness.use_expandable_segments()
    model, inputs = diffusion_shapes.flux(sizes.flux), diffusion_shapes.flux_inputs(sizes.flux)
    link = _manage_beside_link(model, sizes.flux_limit_bytes) if system == "twinmem" else {}
    if system not in ("twinmem", "resident"):
        model.enable_group_offload(torch.device("cuda"), **peers.GROUP_OFFLOADING[system])
    seeds = itertools.count()

    @torch.no_grad()
    def one_pass() -> None:
        model(**diffusion_shapes.redraw(inputs, next(seeds)))

    seconds_per_call(one_pass, 5)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return link | harness.summary(steady_seconds_of_calls(one_pass, 7)[2:])


def diffusion(sizes: Sizes) -> Runs:
    return {
        "twinmem": functools.partial(denoise, "twinmem", sizes),
        "group offloading": functools.partial(denoise, "blocks", sizes),
    }


JOBS = {
    job.__name__: job
    for job in (counts, rows, settling, decoding, decoding_when_all_fits, diffusion)
}


def _runs(jobs: list[str], sizes: Sizes) -> Iterator[tuple[str, str, Callable[[], Result]]]:
    for job in jobs:
        name, _, only = job.partition(":")
        for system, run in JOBS[name](sizes).items():
            if only in system:
                yield name, system, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "jobs", nargs="*", default=list(JOBS), help=f"of {', '.join(JOBS)}; JOB:TEXT picks its runs"
    )
    parser.add_argument("--tiny", action="store_true", help="use tiny models, to try the script")
    options = parser.parse_args()
    for job, system, run in _runs(options.jobs, TINY if options.tiny else Sizes()):
        report("loops", {"job": job, "system": system} | in_own_process(run))


if __name__ == "__main__":
    main()
