"""Where a step's time and memory go, as a summary, a page and a Perfetto timeline."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from twinmem import _core
from twinmem._core import Trace, format_bytes
from twinmem._errors import Error, OutOfMemoryError
from twinmem._placement import PolicyLike
from twinmem._report import page
from twinmem._report.diagnosis import (
    activation_figures,
    activations_text,
    advise,
    bottleneck,
    format_seconds,
    homes,
    homes_text,
    measured_finding,
)
from twinmem._report.disk import disk_figures, disk_finding, disk_text
from twinmem._traces import (
    PathLike,
    ReplayResult,
    Size,
    Timeline,
    lower_bound_bytes,
    open_trace,
    replay,
)

__all__ = ["Report", "report"]

_COMPARED = ("auto", "gemini", "lru", "static", "cpu", "cuda")
_FIGURES = (
    "h2d_bytes",
    "d2h_bytes",
    "move_volume",
    "peak_model_bytes",
    "peak_device_bytes",
    "stall_seconds",
    "step_seconds",
)


class Report:
    """A replay, read for its bottleneck. Print it. Get one from `report` or `Runtime.report`."""

    def __init__(
        self,
        trace: Trace,
        policy: PolicyLike,
        limits: dict[str, Any],
        bytes_per_second: float | None = None,
        history: Sequence[_core.IterationStats] = (),
    ) -> None:
        options = {**limits, "bytes_per_second": bytes_per_second}
        self._trace = trace
        self._policy = str(policy) if isinstance(policy, (str, Path)) else type(policy).__name__
        self._result = replay(trace, policy, **options, timeline=True)
        self._timeline = self._result.timeline or Timeline([], [], [], [], [])
        self._bound = lower_bound_bytes(trace, **limits)
        self._history = [stats.to_dict() for stats in history]
        self._policies: dict[str, ReplayResult] = {self._policy: self._result}
        for name in _COMPARED:
            with contextlib.suppress(OutOfMemoryError):
                self._policies[name] = self._policies.get(name) or replay(trace, name, **options)

        given = {name: size for name, size in limits.items() if size is not None}
        traced = {
            "memory_limit": trace.memory_limit_bytes,
            "model_data_limit": trace.model_data_limit_bytes,
        }
        parsed = {
            name: _core.size_bytes(size, name, trace.device_bytes) for name, size in given.items()
        }
        self._limits = {name: size for name, size in (parsed or traced).items() if size is not None}
        # The limit that the model data comes closest to is the one to change.
        peaks = {
            "memory_limit": self._result.peak_device_bytes,
            "model_data_limit": self._result.peak_model_bytes,
        }
        name = max(
            self._limits, key=lambda name: peaks[name] / self._limits[name], default="memory_limit"
        )

        def at_limit(size: int) -> ReplayResult:
            changed: dict[str, Any] = {**self._limits, name: size}
            return replay(trace, **changed, bytes_per_second=bytes_per_second)

        self._disk = disk_figures(self._history, self._result)
        self.bottleneck, self.advice = (
            disk_finding(self._disk, self._result)
            or measured_finding(self._history, self._result, self._policy)
            or (
                bottleneck(self._result),
                advise(
                    trace,
                    self._result,
                    self._policies,
                    (name, self._limits.get(name, 2**60)),
                    at_limit,
                ),
            )
        )

    def to_dict(self) -> dict[str, Any]:
        """All that the summary says, ready for JSON. `measured` and `disk` are not replayed."""
        return {
            "bottleneck": self.bottleneck,
            "advice": self.advice,
            "policy": self._policy,
            "memory_limit": self._limits.get("memory_limit"),
            "model_data_limit": self._limits.get("model_data_limit"),
            **{name: getattr(self._result, name) for name in _FIGURES},
            "lower_bound_bytes": self._bound,
            "homes": homes(self._trace, self._timeline),
            "activations": activation_figures(self._trace, self._result),
            "policies": {
                policy: {name: getattr(result, name) for name in _FIGURES}
                for policy, result in self._policies.items()
            },
            "disk": self._disk,
            "measured": self._history[-1] if self._history else None,
        }

    def __str__(self) -> str:
        result = self._result
        limits = ", ".join(f"{name} {format_bytes(size)}" for name, size in self._limits.items())
        compute = format_seconds(max(result.step_seconds - result.stall_seconds, 0))
        lines = [
            f"Bottleneck: {self.bottleneck}.",
            self.advice,
            "",
            f"Policy          {self._policy}, {limits or 'no limit'}",
            f"Predicted step  {format_seconds(result.step_seconds)} ({compute} of compute, "
            f"{format_seconds(result.stall_seconds)} of stalls)",
            f"Moved           {format_bytes(result.h2d_bytes)} to the device, "
            f"{format_bytes(result.d2h_bytes)} to the host",
            f"Peak memory     {format_bytes(result.peak_device_bytes)}, with up to "
            f"{format_bytes(result.peak_model_bytes)} of model data",
        ]
        if self._history:
            last = self._history[-1]
            lines.append(
                f"Last iteration  {format_bytes(last['move_volume'])} moved and "
                f"{format_seconds(last['stall_seconds'])} of stalls, as measured"
            )
        if self._disk:
            lines.append(disk_text(self._disk))
        if activations := activations_text(activation_figures(self._trace, result)):
            lines.append(activations)
        if count := len(self._trace.recent):
            lines.append(
                f"The figures are means over the last {count} iterations, which differ in their "
                "passes or batches. The plots show the longest."
                if count > 1
                else "The figures are for the passes and batches of the last iteration."
            )
        if not self._trace.timed:
            lines.append("The trace has no compute times, so a step is its stalls alone.")
        return "\n".join([*lines, "", homes_text(homes(self._trace, self._timeline))])

    __repr__ = __str__

    def save_html(self, path: PathLike) -> None:
        """Writes one page that needs no other file, no script and no network."""
        _write(path, page.render(self.to_dict(), self._trace, self._timeline, self._history))

    def save_perfetto(self, path: PathLike) -> None:
        """Writes the replayed iteration in Chrome's trace format, which Perfetto opens."""
        _write(path, json.dumps({"displayTimeUnit": "ms", "traceEvents": list(self._events())}))

    def _events(self) -> Iterator[dict[str, Any]]:
        timeline, tensors = self._timeline, self._trace.tensors
        yield {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "twinmem replay"}}
        for track, name in enumerate(("compute", "stalls", "to device", "to host"), 1):
            yield {"ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": {"name": name}}

        def span(track: int, index: int, start: float, end: float) -> dict[str, Any]:
            # Whole nanoseconds, so that spans which touch do not overlap by a rounding error.
            first, last, tensor = round(start * 1e9), round(end * 1e9), tensors[index]
            event = {
                "ph": "X",
                "pid": 1,
                "tid": track,
                "ts": first / 1e3,
                "dur": (last - first) / 1e3,
            }
            return event | {
                "name": tensor.name,
                "cat": tensor.kind.value,
                "args": {"bytes": tensor.bytes},
            }

        closing = (use.id for use in self._trace.uses if use.adjusts)
        for index, period in zip(closing, timeline.periods, strict=True):
            yield span(1, index, period.start_seconds, period.end_seconds)
            memory = {"model bytes": period.model_bytes, "non-model bytes": period.non_model_bytes}
            yield {
                "ph": "C",
                "pid": 1,
                "name": "device memory",
                "ts": period.start_seconds * 1e6,
                "args": memory,
            }
        for track, spans in enumerate((timeline.stalls, timeline.fetches, timeline.write_backs), 2):
            yield from (span(track, *each) for each in spans)


def _write(path: PathLike, text: str) -> None:
    try:
        Path(path).write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def report(
    trace: Trace | PathLike,
    policy: PolicyLike = "auto",
    *,
    memory_limit: Size | None = None,
    model_data_limit: Size | None = None,
    bytes_per_second: float | None = None,
) -> Report:
    """Names a trace's bottleneck and one change worth making. Arguments are as in `replay`."""
    limits = {"memory_limit": memory_limit, "model_data_limit": model_data_limit}
    return Report(open_trace(trace), policy, limits, bytes_per_second)
