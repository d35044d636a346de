"""The machine's rates, and the optimizer's kernels and paths beside them."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import twinmem
from harness import Result, in_own_process, report, seconds_per_call, steady_seconds_per_call
from twinmem import _core
from twinmem._tools.rules import rule_of

#: For a bf16 parameter: the state on the link each way, a weight on it, and what the CPU's update
#: reads and writes.
STATE_BYTES, WEIGHT_BYTES, UPDATE_BYTES = 10, 2, 26
_BUFFER_BYTES = 1 << 30


def _copier() -> Callable[[bool, bool], None]:
    host = [torch.empty(_BUFFER_BYTES, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
    device = [buffer.cuda() for buffer in host]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]

    def copy(up: bool, down: bool) -> None:
        if up:
            with streams[0]:
                device[0].copy_(host[0], non_blocking=True)
        if down:
            with streams[1]:
                host[1].copy_(device[1], non_blocking=True)

    return copy


def machine() -> Result:
    """Bytes a second of pinned copies and of a STREAM-style `a += b`, alone and all at once."""
    copy = _copier()
    a, b = torch.ones(_BUFFER_BYTES // 2), torch.ones(_BUFFER_BYTES // 2)

    def link(up: bool, down: bool) -> float:
        return _BUFFER_BYTES / seconds_per_call(functools.partial(copy, up, down), 12)

    def memory(seconds: float) -> float:
        torch.set_num_threads(_core.cpu_thread_count())
        start, passes = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            a.add_(b)
            passes += 1
        return passes * 3 * a.nbytes / (time.perf_counter() - start)

    link(True, True)
    rates = {
        "h2d": link(True, False),
        "d2h": link(False, True),
        "two_way": link(True, True),
        "memory": memory(0.5),
    }
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(memory, 0.8)
        laps = []
        while not beside.done():
            laps.append(seconds_per_call(functools.partial(copy, True, True), 4))
    rates |= {
        "two_way_beside_memory": _BUFFER_BYTES * len(laps) / sum(laps),
        "memory_beside_link": beside.result(),
    }
    # The weights that the CPU updates take their share of the link.
    on_cpu = rates["memory_beside_link"] / UPDATE_BYTES
    together = (
        on_cpu + max(0.0, rates["two_way_beside_memory"] - on_cpu * WEIGHT_BYTES) / STATE_BYTES
    )
    best = max(together, rates["two_way"] / STATE_BYTES, rates["memory"] / UPDATE_BYTES)
    return {f"{name}_bytes_per_second": rate for name, rate in rates.items()} | {
        "updates_per_second": best,
        "cpu_threads": _core.cpu_thread_count(),
        "simd": _core.simd_level(),
    }


def floor_seconds(limit_gib: float, compute: Result, rates: Result) -> float:
    """The least step time with fp32 state, from a run of "compute" and the rates of `machine`.

    Exact clipping lets no update start before backward ends, and forward waits for the updates.
    So what does not fit on the GPU by then is updated off it, during one forward at best.
    """
    count = compute["parameters"]
    room = limit_gib * 2**30 - count * 2 * WEIGHT_BYTES
    off_gpu = max(0.0, count - max(0.0, room) / STATE_BYTES)
    forward, update = compute["forward_seconds"], off_gpu / rates["updates_per_second"]
    return float(compute["step_seconds"] - forward + max(forward, update))


def _path(cpu_share: float, count: int = 32, elements: int = 25 << 20) -> tuple[float, float]:
    """Steps with no forward or backward. Returns elements, and bytes each way, a second."""
    model = nn.ParameterList(
        torch.randn(elements, dtype=torch.bfloat16, device="cuda") for _ in range(count)
    )
    for weight in model:
        weight.grad = torch.randn_like(weight)
    optimizer = twinmem.optim.AdamW(model.parameters(), cpu_share=cpu_share)
    limit = elements * (count * 2 * WEIGHT_BYTES + 6 * STATE_BYTES)
    with twinmem.manage(model, optimizer, model_data_limit=limit) as runtime:

        def step() -> None:
            optimizer.step()
            optimizer.flush()

        for _ in range(6):
            seconds_per_call(step, 1)
        before, steps = runtime.totals.move_volume, 6
        seconds = seconds_per_call(step, steps)
        moved = (runtime.totals.move_volume - before) / steps / 2
    return count * elements / seconds, moved / seconds


def kernels(elements: int = 1 << 28) -> Result:
    """Each rule's update of one bf16 weight, on the GPU beside a copy there, and on the CPU."""
    source = torch.empty(2 * _BUFFER_BYTES, dtype=torch.uint8, device="cuda")
    copy = functools.partial(torch.empty_like(source).copy_, source)
    copy_rate = 2 * source.nbytes / steady_seconds_per_call(copy, 20)
    result = {"device_copy_bytes_per_second": copy_rate}
    for name, kind in (("adamw", twinmem.optim.AdamW), ("adamw8bit", twinmem.optim.AdamW8bit)):
        weight = nn.Parameter(torch.randn(elements, dtype=torch.bfloat16, device="cuda"))
        weight.grad = torch.randn_like(weight)
        optimizer, rule = kind([weight]), rule_of(name)
        optimizer.step()
        # A step also takes the gradient's norm, which the profile tells apart from the update.
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            seconds_per_call(optimizer.step, 20)
        (update,) = (each for each in profile.key_averages() if "_update<" in each.key)
        moved_bytes = 3 * weight.nbytes + 2 * rule.state_bytes(weight.dtype, elements)
        result[f"{name}_cuda_bytes_per_second"] = moved_bytes / (update.device_time / 1e6)
        result[f"{name}_cpu_parameters_per_second"] = _core.measure_cpu_update_rate(rule, elements)
    return result


def paths() -> Result:
    rates = machine() | kernels()
    streamed, on_cpu = _path(0.0)[1], _path(1.0)[0] * UPDATE_BYTES
    return rates | {
        "streamed_bytes_per_second": streamed,
        "streamed_ratio": streamed / rates["two_way_bytes_per_second"],
        "cpu_path_bytes_per_second": on_cpu,
        "cpu_path_ratio": on_cpu / rates["memory_bytes_per_second"],
    }


if __name__ == "__main__":
    report("rates", in_own_process(paths))
