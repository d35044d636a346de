"""Runs twinmem and its peers on each workload, and sets each step time against the floor."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from pathlib import Path

import rates
from harness import Result, in_own_process, report
from train import Workload, measure

WORKLOADS = {
    "3B-8K": (
        Workload("3B", 24),
        ["resident", "twinmem", "reflow", "reflow:1", "zero2", "zero3:0.8", "fsdp2", "gemini"],
    ),
    "3B-32K": (Workload("3B", 24, micro_batches=4), ["resident", "twinmem"]),
    "7B-16K": (Workload("7B", 78, tokens=16384), ["twinmem", "zero3:0.55", "reflow"]),
    "12B-8K": (Workload("12B", 78), ["twinmem:0"]),
}


def floor_seconds(workload: Workload, compute: Result, updates_per_second: float) -> float:
    """The least step time that the measured rates allow.

    Exact clipping lets no update start before backward ends, and forward waits for the updates.
    So what does not fit on the GPU by then is updated off it, during one forward at best.
    """
    count = compute["parameters"]
    room = (workload.limit_gib or 0) * 2**30 - count * 2 * rates.WEIGHT_BYTES
    off_gpu = max(0.0, count - max(0.0, room) / rates.STATE_BYTES)
    forward = compute["forward_seconds"]
    return float(compute["step_seconds"] - forward + max(forward, off_gpu / updates_per_second))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--systems", nargs="+", help="in place of each workload's own list")
    parser.add_argument("--timelines", type=Path, help="a folder for twinmem's GPU timelines")
    options = parser.parse_args()
    machine = in_own_process(rates.machine)
    report("machine", machine)
    for name in options.workloads:
        workload, systems = WORKLOADS[name]
        workload = dataclasses.replace(workload, timelines=options.timelines)
        floor = None
        for system in ["compute", *(options.systems or systems)]:
            result = in_own_process(functools.partial(measure, system, workload))
            if system == "compute" and "error" not in result | machine:
                floor = floor_seconds(workload, result, machine["updates_per_second"])
            if floor and "error" not in result:
                result |= {"floor_seconds": floor, "over_floor": result["step_seconds"] / floor}
            report("train", {"workload": name, "system": system} | result)


if __name__ == "__main__":
    main()
