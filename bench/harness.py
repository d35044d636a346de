"""Times steps, and runs each contender in a process of its own."""

from __future__ import annotations

import gc
import itertools
import json
import multiprocessing
import os
import platform
import resource
import statistics
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import twinmem

Result = dict[str, Any]

# Otherwise an import that merely asks for a GPU keeps forked processes from using it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"


def seconds_per_call(call: Callable[[], object], count: int) -> float:
    """The mean over `count` calls, with one synchronisation before and one after."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


class Clock:
    """Marks the ends of steps, on a GPU by events, so that nothing waits in between."""

    def __init__(self, on_gpu: bool = True) -> None:
        self._on_gpu = on_gpu
        self._marks: list[Any] = []

    def mark(self) -> None:
        if not self._marks:
            # Set-up leaves Python with a full collection due, which stops any system for 0.3 s.
            gc.collect()
        if self._on_gpu:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def seconds(self) -> list[float]:
        pairs = itertools.pairwise(self._marks)
        if not self._on_gpu:
            return [stop - start for start, stop in pairs]
        torch.cuda.synchronize()
        return [start.elapsed_time(stop) / 1e3 for start, stop in pairs]


def steady_seconds_of_calls(
    call: Callable[[], object], count: int, on_gpu: bool = True
) -> list[float]:
    """The times of `count` calls in a row, by events on the current stream.

    Nothing waits in between, so each call takes over as much deferred work as it leaves.
    """
    clock = Clock(on_gpu)
    clock.mark()
    for _ in range(count):
        call()
        clock.mark()
    return clock.seconds()


def steady_seconds_per_call(call: Callable[[], object], count: int) -> float:
    """The mean over `count` calls that follow another."""
    return statistics.fmean(steady_seconds_of_calls(call, count + 1)[1:])


def summary(each_seconds: list[float], on_gpu: bool = True) -> Result:
    """What every job reports: the times of its timed steps, and the peaks of its memory."""
    return {
        "step_seconds": statistics.fmean(each_seconds),
        "each_seconds": [round(each, 4) for each in each_seconds],
        "peak_device_bytes": torch.cuda.max_memory_reserved() if on_gpu else None,
        "peak_host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


def use_expandable_segments() -> None:
    """twinmem turns this on by itself. It spares the others fragmentation under the cap."""
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def cap(limit_bytes: int | None) -> None:
    """Gives a peer the cap that `memory_limit` sets for twinmem."""
    if limit_bytes is not None:
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])


def ram_bytes(field: str) -> int:
    """A field of /proc/meminfo, such as MemTotal."""
    words = Path("/proc/meminfo").read_text().split()
    return int(words[words.index(f"{field}:") + 1]) * 1024


def _failure(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return "not installed"
    if isinstance(error, MemoryError | twinmem.HostMemoryError) or "can't allocate" in str(error):
        return "out of RAM"
    if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
        return "out of memory"
    return "failed"


def _serve(measure: Callable[[], Result], answer: Connection) -> None:
    try:
        answer.send(measure() | {"gpu": torch.cuda.get_device_name()})
    except Exception as error:
        traceback.print_exc()
        answer.send({"failure": _failure(error), "error": f"{type(error).__name__}: {error}"[:300]})


def in_own_process(
    measure: Callable[[], Result],
    most_seconds: float = 300,
    *,
    fork: bool = True,
    spare_ram_bytes: int = 0,
) -> Result:
    """The result of `measure`, or else the kind of its "failure" and the text of the "error".

    A fork spares the imports, but the caller must not have used CUDA. The process is ended when
    the machine has less than `spare_ram_bytes` left, before the kernel picks a process to end.
    """
    context: Any = multiprocessing.get_context("fork" if fork else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(measure, sender))
    process.start()
    sender.close()
    deadline = time.monotonic() + most_seconds
    try:
        while not receiver.poll(0.05):
            if time.monotonic() > deadline:
                return {"failure": "timed out", "error": f"no result within {most_seconds:g} s"}
            if ram_bytes("MemAvailable") < spare_ram_bytes:
                return {"failure": "out of RAM", "error": "it took all of the machine's RAM"}
        result: Result = receiver.recv()
        return result
    except EOFError:
        process.join()
        return {"failure": "failed", "error": f"the process ended with status {process.exitcode}"}
    finally:
        process.kill()
        process.join()


def report(benchmark: str, result: Result) -> None:
    """Prints one line of JSON."""
    versions = {"torch": torch.__version__, "python": platform.python_version()}
    print(json.dumps({"benchmark": benchmark} | result | versions), flush=True)
