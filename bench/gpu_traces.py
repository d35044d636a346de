"""Records traces of real shapes on a GPU, for the table of policies."""

from __future__ import annotations

import dataclasses
import random
from pathlib import Path

import torch

import contenders
import replay_table
import shapes
import twinmem
from harness import Result


@dataclasses.dataclass(frozen=True)
class Loop:
    shape: str
    rows: int
    #: For each step, the length of its rows and the number of its micro-batches.
    steps: list[tuple[int, int]]
    liger: bool = False
    #: The lowest limit that is replayed, since a trace suits none below its own.
    limit_bytes: int = 12 * 2**30

    def tiny(self) -> Loop:
        steps = [(length // 32, count) for length, count in self.steps]
        return dataclasses.replace(self, shape="tiny", steps=steps, limit_bytes=2**30)


def _varying_steps(count: int) -> list[tuple[int, int]]:
    draw = random.Random(0)
    return [(draw.randint(512, 2048), draw.randint(1, 3)) for _ in range(count)]


LOOPS = {
    "3B-8K": Loop("3B", 4, [(2048, 1)] * 6),
    "3B-long": Loop("3B-wide", 1, [(32768, 1)] * 6, liger=True),
    "3B-varying": Loop("3B", 2, _varying_steps(14)),
}


def record(loop: Loop, path: Path) -> Result:
    """Saves the trace, and returns its replays. The CPU gets no share, which replay would omit."""
    lengths = {length for length, _ in loop.steps}
    # cuDNN's attention plans anew for each length, which the trace would take for compute.
    torch.backends.cuda.enable_cudnn_sdp(len(lengths) == 1)
    model = shapes.llama(loop.shape, sequence=max(lengths), liger=loop.liger)
    contender = contenders.managed(model, loop.limit_bytes, 1, cpu_share=0)
    for seed, (length, count) in enumerate(loop.steps):
        contender.step(shapes.batches(count, loop.rows * length, sequence=length, seed=seed))
    assert contender.runtime is not None
    path.parent.mkdir(parents=True, exist_ok=True)
    contender.runtime.save_trace(path)
    replays = list(replay_table.compare(path.stem, twinmem.Trace.load(path)))
    return {"trace_bytes": path.stat().st_size, "replays": replays} | contender.details()
