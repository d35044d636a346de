"""Traces and their replay."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import NamedTuple

from twinmem import _core
from twinmem._core import Trace, TraceBuilder
from twinmem._errors import InvalidArgumentError
from twinmem._placement import PolicyLike

__all__ = ["ReplayResult", "Timeline", "Trace", "TraceBuilder", "lower_bound_bytes", "replay"]

PathLike = str | os.PathLike[str]
Size = int | float | str


class Span(NamedTuple):
    id: int
    start_seconds: float
    end_seconds: float


class Period(NamedTuple):
    start_seconds: float
    end_seconds: float
    model_bytes: int
    non_model_bytes: int


@dataclass(frozen=True)
class Timeline:
    """What happened when in one iteration, in seconds from its start.

    A span's `id` is an index into the trace's tensors. The last copies may end after the iteration.
    """

    periods: list[Period]
    fetches: list[Span]
    write_backs: list[Span]
    stalls: list[Span]
    residency: list[Span]


@dataclass(frozen=True)
class ReplayResult:
    """A steady iteration as replay predicts it, with the names of `IterationStats`."""

    steady: bool
    h2d_bytes: int
    d2h_bytes: int
    move_volume: int
    h2d_bytes_by_kind: dict[str, int]
    d2h_bytes_by_kind: dict[str, int]
    evictions: int
    peak_model_bytes: int
    peak_device_bytes: int
    stall_seconds: float
    step_seconds: float
    timeline: Timeline | None = field(default=None, repr=False)


def open_trace(trace: Trace | PathLike) -> Trace:
    if isinstance(trace, Trace):
        return trace
    if not isinstance(trace, (str, os.PathLike)):
        hint = ". A runtime has no trace until an iteration has ended" if trace is None else ""
        raise InvalidArgumentError(f"expected a Trace or a path, not {type(trace).__name__}{hint}")
    return Trace.load(trace)


def replay(
    trace: Trace | PathLike,
    policy: PolicyLike = "auto",
    *,
    memory_limit: Size | None = None,
    model_data_limit: Size | None = None,
    bytes_per_second: float | None = None,
    timeline: bool = False,
) -> ReplayResult:
    """Runs a trace through the manager's own decision code on a virtual clock. It needs no GPU.

    With neither limit, those that the trace was recorded under hold. With one, the other is lifted.

    Args:
        trace: A trace, or the path of a saved one.
        policy: A name, a policy object, or the path of a plug-in.
        memory_limit: As in `manage`.
        model_data_limit: As in `manage`.
        bytes_per_second: Replaces the traced rate of the link, in both directions.
        timeline: Whether to fill in the result's `timeline`.

    Raises:
        OutOfMemoryError: The policy cannot keep the limits.
    """
    options = _core.ReplayOptions(memory_limit, model_data_limit, bytes_per_second, timeline)
    figures = _core.replay(open_trace(trace), policy, options)
    rows = figures.pop("timeline")
    if not timeline:
        return ReplayResult(**figures)
    periods = [Period(*row) for row in rows.pop("periods")]
    spans = {name: [Span(*row) for row in kind] for name, kind in rows.items()}
    return ReplayResult(**figures, timeline=Timeline(periods, **spans))


def lower_bound_bytes(
    trace: Trace | PathLike,
    *,
    memory_limit: Size | None = None,
    model_data_limit: Size | None = None,
) -> int:
    """A move volume that no policy's steady iteration can stay under. Limits are as in `replay`."""
    options = _core.ReplayOptions(memory_limit, model_data_limit, None, False)
    return _core.lower_bound_bytes(open_trace(trace), options)
