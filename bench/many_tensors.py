"""Times the steps of a model with many tiny tensors on the emulated device, in CPU seconds.

Only the launching thread's time counts, and about half of the model data fits.
"""

from __future__ import annotations

import argparse
import time

import torch
from torch import nn

import twinmem
from harness import report

WIDTH = 16
STEPS = 6


def seconds_of_steps(tensors: int) -> list[float]:
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(tensors // 2))
    )
    optimizer = twinmem.optim.AdamW(model.parameters())
    limit = 2 * sum(weight.nbytes for weight in model.parameters())
    seconds = []
    with twinmem.manage(model, optimizer, "emulated", model_data_limit=limit):
        for _ in range(STEPS):
            start = time.thread_time()
            model(torch.randn(2, WIDTH)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            seconds.append(round(time.thread_time() - start, 2))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[3_000, 30_000])
    for count in parser.parse_args().counts:
        report("many_tensors", {"tensors": count, "each_seconds": seconds_of_steps(count)})


if __name__ == "__main__":
    main()
