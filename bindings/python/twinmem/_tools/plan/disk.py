"""What a disk below the host holds and moves."""

from __future__ import annotations

import dataclasses
import functools

from twinmem import _core

#: A modest NVMe drive, which reads and writes at this rate.
USUAL_BYTES_PER_SECOND = 2e9
_PROBE_BYTES = 128 << 20


@dataclasses.dataclass(frozen=True)
class Disk:
    room_bytes: int
    bytes_per_second: float


@dataclasses.dataclass(frozen=True)
class DiskTraffic:
    """The least that a step needs."""

    room_bytes: int
    read_bytes: int
    written_bytes: int


@functools.cache
def measured_disk(folder: str) -> Disk:
    found = _core.measure_disk(folder, _PROBE_BYTES)
    rates = found["read_bytes_per_second"], found["write_bytes_per_second"]
    both = 2 / sum(1 / rate for rate in rates) if all(rates) else USUAL_BYTES_PER_SECOND
    return Disk(found["free_bytes"], both)


def disk_traffic(
    missing_bytes: int, frozen_bytes: int, state_bytes: int, micro_batches: int
) -> DiskTraffic:
    """For `missing_bytes` that neither the device nor the host can hold at the peak.

    Frozen weights are read from their own files, in each forward and each backward. The optimizer's
    state is written and read once a step, and all else in each micro-batch.
    """
    frozen = min(missing_bytes, frozen_bytes)
    state = min(missing_bytes - frozen, state_bytes)
    other = missing_bytes - frozen - state
    written = state + other * micro_batches
    return DiskTraffic(state + other, 2 * frozen * micro_batches + written, written)
