"""Sets the predictions of `twinmem plan` beside the results that train.py printed."""

from __future__ import annotations

import argparse
import fileinput
import json
from collections.abc import Iterable, Iterator
from typing import Any

import shapes
import twinmem
from twinmem._tools.plan.cards import CARDS

Result = dict[str, Any]
#: The systems of systems.py that `plan` predicts, with its name for their optimizers.
OPTIMIZERS: dict[str, Any] = {"twinmem": "adamw", "adamw8bit": "adamw8bit"}
COLUMNS = ("Job", "Device: planned, measured", "RAM: planned, measured", "Step: planned, measured")


def predict(result: Result, **machine: Any) -> twinmem.Plan:
    """`machine` has the options of `plan` that describe the host."""
    system, _, share = result["system"].partition(":")
    job = result["options"]
    words = set(result["gpu"].replace("-", " ").split())
    card = next((key for key, each in CARDS.items() if words >= set(each.name.split())), None)
    return twinmem.plan(
        shapes.config(job["shape"], job["sequence"]),
        int(job["limit_gib"] * 2**30) if job["limit_gib"] else None,
        job["tokens"],
        sequence=min(job["sequence"], job["tokens"]),
        micro_batches=job["micro_batches"],
        checkpointing=job["checkpointing"],
        liger=job["liger"],
        optimizer=OPTIMIZERS[system],
        cpu_share=float(share) if share else "auto",
        gpu=card,
        built_on_gpu=True,
        **machine,
    )


def pairs(answer: twinmem.Plan, result: Result) -> list[tuple[Any, Any]]:
    """The peak of the device, the peak of RAM and the step, each as planned and as measured."""
    return [
        (answer.peak_device_bytes, result.get("peak_device_bytes")),
        (answer.peak_ram_bytes, result.get("peak_host_bytes")),
        (answer.step_seconds, result.get("step_seconds")),
    ]


def _cell(planned: float | None, measured: float | None, unit: str) -> str:
    if planned is None or measured is None:
        return "does not fit" if measured else ""
    scale, digits = (2**30, 1) if unit == "GiB" else (1, 3)
    figures = f"{planned / scale:.{digits}f}, {measured / scale:.{digits}f} {unit}"
    return f"{figures} ({planned / measured - 1:+.0%})"


def rows(lines: Iterable[str], **machine: Any) -> Iterator[list[str]]:
    """Other systems, other benchmarks and runs that failed are passed over."""
    for result in (json.loads(line) for line in lines if line.startswith("{")):
        system = result.get("system", "").partition(":")[0]
        if result.get("benchmark") != "train" or system not in OPTIMIZERS or "error" in result:
            continue
        job = result["options"]
        name = f"{job['shape']}, {job['micro_batches']} x {job['tokens']:,} tokens"
        name += f" in {job['limit_gib']:g} GiB" if job["limit_gib"] else ""
        figures = zip(pairs(predict(result, **machine), result), ("GiB", "GiB", "s"), strict=True)
        yield [f"{name}, {result['system']}", *(_cell(*pair, unit) for pair, unit in figures)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("files", nargs="*", default=[], help="lines of JSON; by default, the standard input")
    add("--link-rate", dest="bytes_per_second", type=float, help="bytes a second, both ways busy")
    add("--cpu-rate", dest="cpu_elements_per_second", type=float, help="parameters a second")
    add("--host-limit", help="by default, what this machine can spare")
    machine = vars(parser.parse_args())
    with fileinput.input(machine.pop("files")) as lines:
        print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
        for row in rows(lines, **machine):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
