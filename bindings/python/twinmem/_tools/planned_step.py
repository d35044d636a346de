"""Turns a dry run into the trace of a step with twinmem.optim.AdamW, and replays that."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch

from twinmem._core import Trace, TraceBuilder
from twinmem._report.diagnosis import COMPUTE, NOTABLE, TO_DEVICE, bottleneck, homes
from twinmem._tools.dry_run import Gpu, Stretch
from twinmem._traces import replay

# The part of the limit that a runtime leaves for fragmentation at first, and its least size.
_SLACK_SHARE = 0.04
_LEAST_SLACK_BYTES = 24 << 20
# The workspaces of cuBLAS, for the launching thread and for autograd's.
_WORKSPACE_BYTES = 64 << 20
# State that does not fit beside its weight passes through the device in slices this long.
_SLICE_ELEMENTS = 12 << 20
# As the optimizer tunes the CPU's share: the stall that starts it, its stride, the gain it needs.
_LEAST_STALL = 0.03
_STRIDE = 1.35
_LEAST_GAIN = 0.01


@dataclasses.dataclass(frozen=True)
class Workload:
    weights: Mapping[str, torch.Tensor]
    fixed_bytes: int
    stretches: list[Stretch]
    passes: int
    gpu: Gpu
    link_bytes_per_second: float
    cpu_elements_per_second: float

    def trained(self) -> list[str]:
        """The weights that get a gradient, in the order of their first use."""
        names = {stretch.gradient for stretch in self.stretches} & self.weights.keys()
        used = (name for stretch in self.stretches for name in stretch.unit)
        return [name for name in dict.fromkeys(used) if name in names]


@dataclasses.dataclass(frozen=True)
class Step:
    #: The fields of a `Plan` that describe the step.
    figures: dict[str, Any]
    non_model_bytes: int
    host_bytes: int
    #: From the step's start until the last weight is updated.
    update_seconds: float


def _state_of(weight: torch.Tensor) -> dict[str, int]:
    """The bytes an element of what the optimizer keeps."""
    moments = {"exp_avg": 4, "exp_avg_sq": 4}
    return moments | {"remainder": 2} if weight.element_size() == 2 else moments


class _Iteration:
    """Each weight is updated just before its first use. The CPU takes those needed last."""

    def __init__(self, work: Workload, passes: int, room_bytes: int, cpu_share: float) -> None:
        self.builder = TraceBuilder(work.link_bytes_per_second, work.fixed_bytes)
        # For each period: the model data that exists, and the device memory that it must have.
        self.existing_bytes: list[int] = []
        self.needed_bytes: list[int] = []
        # The first period after the last update.
        self.updated_at = 0
        self._work, self._room_bytes = work, room_bytes
        self._sizes: list[int] = []
        weights, trained = work.weights, work.trained()
        self._ids = {name: self._add(name, each.nbytes, "weight") for name, each in weights.items()}
        self._gradients = {
            name: self._add(f"{name}.grad", weights[name].nbytes, "gradient") for name in trained
        }
        self._pending = set(trained)
        self._total_bytes = work.fixed_bytes + sum(self._sizes)
        self._total_bytes += sum(
            sum(_state_of(weights[name]).values()) * weights[name].numel() for name in trained
        )

        self.on_cpu: set[str] = set()
        left = cpu_share * sum(weights[name].numel() for name in trained)
        while trained and weights[trained[-1]].numel() / 2 <= left:
            left -= weights[trained[-1]].numel()
            self.on_cpu.add(trained.pop())

        starts = [index for index, stretch in enumerate(work.stretches) if stretch.unit]
        for number in range(passes):
            for start, end in itertools.pairwise([*starts, len(work.stretches)]):
                self._add_unit(work.stretches[start], work.stretches[start + 1 : end], number == 0)

    def _add(self, name: str, size: int, kind: str) -> int:
        self._sizes.append(size)
        return self.builder.add_tensor(name, size, kind)

    def _period(
        self, pinned: list[int], seconds: float, other_bytes: int, hold: int = 1, **uses: list[int]
    ) -> None:
        other_bytes += _WORKSPACE_BYTES
        self.builder.add_period(**uses, seconds=seconds, non_model_bytes=other_bytes, hold=hold)
        self.existing_bytes.append(self._total_bytes)
        pinned_bytes = sum(self._sizes[each] for each in itertools.chain(pinned, *uses.values()))
        self.needed_bytes.append(other_bytes + self._work.fixed_bytes + pinned_bytes)

    def _update(self, name: str, other_bytes: int) -> None:
        weight, gradient = self._work.weights[name], self._gradients[name]
        parts = _state_of(weight)
        width = 2 * weight.element_size() + sum(parts.values())
        room = self._room_bytes - other_bytes - _WORKSPACE_BYTES - self._work.fixed_bytes
        whole = name in self.on_cpu or width * weight.numel() <= room
        for start in range(0, weight.numel(), weight.numel() if whole else _SLICE_ELEMENTS):
            count = weight.numel() if whole else min(_SLICE_ELEMENTS, weight.numel() - start)
            suffix = "" if count == weight.numel() else f"[{start}:]"
            state = [
                self._add(f"{name}.{key}{suffix}", size * count, "optimizer_state")
                for key, size in parts.items()
            ]
            if name not in self.on_cpu:
                # The kernel reads all and writes all but the gradient.
                seconds = (
                    (2 * width - weight.element_size())
                    * count
                    / self._work.gpu.memory_bytes_per_second
                )
                self._period(
                    [], seconds, other_bytes, read=[gradient], write=[self._ids[name], *state]
                )
        self.builder.free(gradient)
        self._total_bytes -= weight.nbytes
        self.updated_at = len(self.existing_bytes)

    def _add_unit(self, stretch: Stretch, arrivals: list[Stretch], first: bool) -> None:
        names = [name for name in stretch.unit if name in self._ids]
        for name in names:
            if name in self._pending:
                self._pending.remove(name)
                self._update(name, stretch.start_bytes)
        ids = [self._ids[name] for name in names]
        arrivals = [each for each in arrivals if each.gradient in self._gradients]
        self._period([], stretch.seconds, stretch.peak_bytes, hold=len(arrivals) + 1, read=ids)
        for arrival in arrivals:
            gradient = self._gradients[str(arrival.gradient)]
            self._total_bytes += self._sizes[gradient] if first else 0
            uses: dict[str, Any] = {"create" if first else "write": [gradient]}
            # Its norm reads it. Adding to it reads two and writes one.
            extra = (
                (1 if first else 4) * self._sizes[gradient] / self._work.gpu.memory_bytes_per_second
            )
            self._period(ids, arrival.seconds + extra, arrival.peak_bytes, **uses)


def least_limit(work: Workload) -> int:
    """The least memory limit under which each unit's weights fit beside the activations."""
    room = max(_Iteration(work, 1, 0, 0).needed_bytes)
    return max(math.ceil(room / (1 - _SLACK_SHARE)), room + _LEAST_SLACK_BYTES)


def predict(work: Workload, limit: int, cpu_share: float) -> Step:
    """Replay sees the device alone. The CPU's updates and their copies are added to that."""
    slack = max(int(_SLACK_SHARE * limit), _LEAST_SLACK_BYTES)
    iteration = _Iteration(work, work.passes, limit - slack, cpu_share)
    trace: Trace = iteration.builder.build(limit, slack)
    result = replay(trace, timeline=True)
    assert result.timeline is not None
    periods = result.timeline.periods

    # A gradient goes to the host, and its weight comes back.
    cpu_bytes = sum(work.weights[name].nbytes for name in iteration.on_cpu)
    cpu_elements = sum(work.weights[name].numel() for name in iteration.on_cpu)
    replayed = periods[iteration.updated_at].start_seconds
    fetching = sum(
        max(min(span.end_seconds, replayed) - span.start_seconds, 0)
        for span in result.timeline.fetches
    )
    link_seconds = fetching + cpu_bytes / work.link_bytes_per_second
    cpu_seconds = cpu_elements / work.cpu_elements_per_second
    delay = max(replayed, link_seconds, cpu_seconds) - replayed
    stall, seconds = result.stall_seconds + delay, result.step_seconds + delay
    bound = bottleneck(result)
    if stall > NOTABLE * seconds and cpu_seconds > max(replayed, link_seconds):
        bound = "the updates on the CPU"
    elif stall > NOTABLE * seconds and bound == COMPUTE:
        bound = TO_DEVICE

    figures = {
        "cpu_share": cpu_share,
        "homes": homes(trace, result.timeline),
        "h2d_bytes": result.h2d_bytes + cpu_bytes,
        "d2h_bytes": result.d2h_bytes + cpu_bytes,
        "move_volume": result.move_volume + 2 * cpu_bytes,
        "peak_device_bytes": result.peak_device_bytes,
        "stall_seconds": stall,
        "step_seconds": seconds,
        "bottleneck": bound,
        "trace": trace,
    }
    away = (
        existing - period.model_bytes
        for existing, period in zip(iteration.existing_bytes, periods, strict=True)
    )
    host_bytes = min(max(away) + 2 * cpu_bytes, max(iteration.existing_bytes))
    return Step(figures, max(trace.non_model_bytes), host_bytes, replayed + delay)


def tune(work: Workload, limit: int, without_cpu: Step) -> Step:
    """The step at the CPU share that the optimizer would settle on."""
    stall, seconds = (without_cpu.figures[name] for name in ("stall_seconds", "step_seconds"))
    weights = [work.weights[name] for name in work.trained()]
    if stall < _LEAST_STALL * seconds or not weights:
        return without_cpu
    saved_bytes = sum(
        (sum(_state_of(each).values()) - each.element_size()) * each.numel() for each in weights
    )
    link_seconds = saved_bytes / work.link_bytes_per_second
    cpu_seconds = sum(each.numel() for each in weights) / work.cpu_elements_per_second
    guess = min(stall / link_seconds, without_cpu.update_seconds / (cpu_seconds + link_seconds))
    best = without_cpu
    for share in (guess, guess * _STRIDE, guess / _STRIDE):
        step = predict(work, limit, min(share, 1))
        if step.figures["step_seconds"] < (1 - _LEAST_GAIN) * best.figures["step_seconds"]:
            best = step
    return best
