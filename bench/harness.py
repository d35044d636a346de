"""Times steps, and runs each contender in a process of its own."""

from __future__ import annotations

import itertools
import json
import multiprocessing
import os
import platform
import statistics
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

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


def steady_seconds_of_calls(call: Callable[[], object], count: int) -> list[float]:
    """The times of `count` calls in a row, by events on the current stream.

    Nothing waits in between, so each call takes over as much deferred work as it leaves.
    """
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(stop) / 1e3 for start, stop in itertools.pairwise(events)]


def steady_seconds_per_call(call: Callable[[], object], count: int) -> float:
    """The mean over `count` calls that follow another."""
    return statistics.fmean(steady_seconds_of_calls(call, count + 1)[1:])


def _serve(measure: Callable[[], Result], answer: Connection) -> None:
    try:
        answer.send(measure() | {"gpu": torch.cuda.get_device_name()})
    except Exception as error:
        traceback.print_exc()
        answer.send({"error": f"{type(error).__name__}: {error}"[:300]})


def in_own_process(measure: Callable[[], Result], most_seconds: float = 300) -> Result:
    """Forks, which spares the imports, so the caller must not have used CUDA."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(measure, sender))
    process.start()
    sender.close()
    try:
        if not receiver.poll(most_seconds):
            return {"error": f"no result within {most_seconds:g} s"}
        result: Result = receiver.recv()
        return result
    except EOFError:
        process.join()
        return {"error": f"the process ended with status {process.exitcode}"}
    finally:
        process.kill()
        process.join()


def report(benchmark: str, result: Result) -> None:
    """Prints one line of JSON."""
    versions = {"torch": torch.__version__, "python": platform.python_version()}
    print(json.dumps({"benchmark": benchmark} | result | versions), flush=True)
