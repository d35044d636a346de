"""Records what the GPU and the link do in a few steps."""

from __future__ import annotations

from collections.abc import Callable

from torch.profiler import ProfilerActivity, profile

from harness import seconds_per_call

LANES = {"adam_update": "update", "HtoD": "to the GPU", "DtoH": "to the host", "": "model"}
STEPS = 3


def record(step: Callable[[], object], steps: int = STEPS) -> dict[str, list[list[float]]]:
    """For each lane its busy stretches, as start and end in milliseconds."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        seconds_per_call(step, steps)
    assert profiler.profiler is not None
    assert profiler.profiler.kineto_results is not None
    events = sorted(
        (event.start_ns(), event.duration_ns(), event.name())
        for event in profiler.profiler.kineto_results.events()
        if event.device_type().name == "CUDA"
    )
    lanes: dict[str, list[list[float]]] = {lane: [] for lane in LANES.values()}
    for start_ns, duration_ns, name in events:
        stretches = lanes[next(lane for mark, lane in LANES.items() if mark in name)]
        start = round((start_ns - events[0][0]) / 1e6, 3)
        end = round(start + duration_ns / 1e6, 3)
        if stretches and start - stretches[-1][1] < 0.02:
            stretches[-1][1] = max(end, stretches[-1][1])
        else:
            stretches.append([start, end])
    return lanes
