"""What the disk did in the last iteration. A replay knows nothing of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from twinmem._core import format_bytes
from twinmem._report.diagnosis import format_seconds
from twinmem._traces import ReplayResult

DISK = "the disk"
_DAY_SECONDS = 24 * 3600


def disk_figures(
    history: Sequence[Mapping[str, Any]], result: ReplayResult
) -> dict[str, float] | None:
    """None if the last iteration did not touch a disk."""
    last = history[-1] if history else None
    if last is None or not (moved := last["disk_read_bytes"] + last["disk_written_bytes"]):
        return None
    busy = last["disk_busy_seconds"]
    # No step is shorter than either of these.
    step = max(result.step_seconds, busy, 1e-9)
    return {
        "read_bytes": last["disk_read_bytes"],
        "written_bytes": last["disk_written_bytes"],
        "bytes_per_second": moved / busy if busy else 0,
        "busy_seconds": busy,
        "wait_seconds": last["disk_wait_seconds"],
        "written_bytes_per_day": last["disk_written_bytes"] * _DAY_SECONDS / step,
    }


def disk_text(figures: Mapping[str, float] | None) -> str:
    if figures is None:
        return ""
    read, written, daily = (
        format_bytes(int(figures[name]))
        for name in ("read_bytes", "written_bytes", "written_bytes_per_day")
    )
    text = (
        f"The last iteration read {read} from the disk and wrote {written}, at "
        f"{figures['bytes_per_second'] / 1e9:.2f} GB/s."
    )
    if figures["written_bytes"]:
        text += f" That is up to {daily} written in a day, which wears the drive."
    return text


def disk_finding(
    figures: Mapping[str, float] | None, result: ReplayResult
) -> tuple[str, str] | None:
    """The disk as the bottleneck, with its advice, if it is that."""
    if figures is None or figures["busy_seconds"] <= result.step_seconds:
        return None
    return DISK, (
        f"The disk works for {format_seconds(figures['busy_seconds'])} of each step. Allow more "
        "host memory, use a faster drive, or put more tokens into each batch."
    )
