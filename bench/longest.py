"""Finds the longest sequence that a shape trains at under a limit, with Liger and AdamW8bit.

What must be on the device at once does not depend on the number of layers. So the search runs on
two of them, and the whole model then trains at the length that was found.
"""

from __future__ import annotations

import argparse
import bisect
import functools
import resource

import torch

import contenders
import shapes
import twinmem
from harness import Result, in_own_process, report, seconds_per_call

STRIDE = 4096
STEPS = 2


def train(options: argparse.Namespace, tokens: int, layers: int | None = None) -> Result:
    shape = shapes.SHAPES[options.shape]
    shapes.SHAPES[options.shape] = shape._replace(layers=layers or shape.layers)
    model = shapes.llama(options.shape, sequence=tokens, liger=True)
    optimizer = twinmem.optim.AdamW8bit(
        model.parameters(), lr=contenders.LR, max_grad_norm=contenders.MAX_GRAD_NORM, cpu_share=0
    )
    twinmem.manage(model, optimizer, memory_limit=options.limit, host_limit=options.host_limit)
    batches = shapes.batches(1, tokens, sequence=tokens)
    losses: list[float] = []

    def step() -> None:
        losses.append(contenders.train_step(model, optimizer, batches).item())

    torch.cuda.reset_peak_memory_stats()
    return {
        "each_seconds": [seconds_per_call(step, 1) for _ in range(STEPS)],
        "losses": losses,
        "peak_device_bytes": torch.cuda.max_memory_reserved(),
        "peak_host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=shapes.SHAPES, default="8B")
    parser.add_argument("--limit", default="24GiB", help="the cap on PyTorch's allocator")
    parser.add_argument("--host-limit")
    parser.add_argument("--least", type=int, default=2**17, help="the first length to consider")
    parser.add_argument("--most", type=int, default=2**18)
    options = parser.parse_args()

    def fails(tokens: int, layers: int | None = 2) -> bool:
        result = in_own_process(functools.partial(train, options, tokens, layers))
        report("longest", {"workload": options.shape, "tokens": tokens, "layers": layers} | result)
        return "error" in result

    lengths = range(options.least, options.most + 1, STRIDE)
    if count := bisect.bisect_left(lengths, True, key=fails):
        fails(lengths[count - 1], None)


if __name__ == "__main__":
    main()
