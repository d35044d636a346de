"""Both kinds of sharding on one NCCL rank, each beside its baseline.

- twinmem's own with `same_path`, where all fits, against the same runtime unsharded.
- twinmem and its AdamW inside FSDP2, under a limit, against FSDP2's own CPU offload.
"""

from __future__ import annotations

import argparse
import functools
import os

import sharding
import train
import twinmem
from harness import Result, in_own_process, report


def own_sharding() -> Result:
    tokens = 2048
    options = {
        "unsharded": None,
        "same_path": twinmem.Sharding(same_path=True),
        "keep_gathered": twinmem.Sharding(same_path=True, keep_gathered=True),
    }
    results = {
        name: in_own_process(functools.partial(sharding.measure, "1B", [tokens], 9, each), 30)
        for name, each in options.items()
    }
    seconds = {
        name: each["step_seconds"][tokens] for name, each in results.items() if "error" not in each
    }
    base = seconds.pop("unsharded", None)
    return results | {"overhead": {name: each / base - 1 for name, each in seconds.items() if base}}


def inside_fsdp2() -> Result:
    workloads = {
        "twinmem_fsdp2": train.Workload("3B", 24, warmup_steps=16, timed_steps=5),
        "fsdp2": train.Workload("3B", 24, warmup_steps=1, timed_steps=2),
    }
    results = {
        system: in_own_process(functools.partial(train.measure, system, workload), 70)
        for system, workload in workloads.items()
    }
    ours, theirs = (each.get("step_seconds") for each in results.values())
    return results | {"speedup": theirs / ours if ours and theirs else None}


def main() -> None:
    jobs = {"own": own_sharding, "fsdp2": inside_fsdp2}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", choices=jobs, nargs="+", default=list(jobs))
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    for name in parser.parse_args().jobs:
        report("sharded_loops", {"job": name} | jobs[name]())


if __name__ == "__main__":
    main()
