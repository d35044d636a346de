"""Follows the pinned host copies through a run, to tell how much RAM it takes at its peak.

That is well over what must be off the device at once. A tensor that comes back keeps its copy until
it is written, so after each new plan the host holds what the old plan and the new one have there.
And a freed buffer serves only a tensor of its own size.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from twinmem import _core
from twinmem._core import Trace
from twinmem._traces import Timeline

#: What a process takes for PyTorch, CUDA's libraries and transformers, with no model in its RAM.
PROCESS_BYTES = 13 * 2**30 // 10


@dataclasses.dataclass
class HostUses:
    """What a trace does not show of the host's side."""

    #: By name, the bytes of the tensors that never give their copy up.
    staying: dict[str, int] = dataclasses.field(default_factory=dict)
    #: The gradients that go to the CPU as they arrive.
    sent_at_once: set[int] = dataclasses.field(default_factory=set)
    #: Slices of state, whose copy is that of the whole.
    slices: set[int] = dataclasses.field(default_factory=set)


class _Arena:
    def __init__(self) -> None:
        self.forecast = _core.ArenaForecast()
        self._holders: defaultdict[str, int] = defaultdict(itertools.count().__next__)

    def take(self, name: str, size: int, loose: bool = False) -> None:
        self.forecast.take(self._holders[name], size, loose)

    def give_back(self, name: str) -> None:
        self.forecast.give_back(self._holders[name])


@dataclasses.dataclass(frozen=True)
class HostCopies:
    """When an iteration under one plan gets host copies and gives them up."""

    trace: Trace
    timeline: Timeline
    uses: HostUses

    def _events(self) -> Iterator[tuple[float, bool, int]]:
        """Each is a time, whether the tensor has a copy from then on, and its id."""
        uses, periods = self.trace.uses, self.timeline.periods
        period_of = [0, *itertools.accumulate(use.adjusts for use in uses)]
        for use, period in zip(uses, period_of, strict=False):
            if use.access != "read":
                yield periods[period].start_seconds, use.id in self.uses.sent_at_once, use.id
        for free in self.trace.frees:
            yield (
                periods[period_of[free.index] - 1].end_seconds if free.index else 0,
                False,
                free.id,
            )
        for span in self.timeline.write_backs:
            yield span.start_seconds, True, span.id

    def run(self, arena: _Arena) -> None:
        """Changes over to this plan, and goes on until the copies of the last one are gone."""
        tensors = [
            (each.name, each.bytes, each.kind == "activation") for each in self.trace.tensors
        ]
        events = [each[1:] for each in sorted(self._events()) if each[2] not in self.uses.slices]
        resident = {span.id for span in self.timeline.residency}
        resident -= {span.id for span in self.timeline.fetches}
        resident |= self.uses.slices
        at_start = {index: index not in resident for index in range(len(tensors))}
        at_start |= {index: has_copy for has_copy, index in events}
        for name, size in self.uses.staying.items():
            arena.take(name, size)
        for has_copy, index in [(True, each) for each, has in at_start.items() if has] + 2 * events:
            if has_copy:
                arena.take(*tensors[index])
            else:
                arena.give_back(tensors[index][0])


@dataclasses.dataclass(frozen=True)
class WarmUp:
    """How a run starts."""

    #: The first iteration, which has no state yet, fits on the device.
    first_fits: bool
    #: What the second one cannot keep there.
    away_bytes: int
    #: The plan that the third one follows.
    first_plan: HostCopies


def peak_pinned_bytes(warm_up: WarmUp, plans: Sequence[HostCopies], from_cpu: bool) -> int:
    """For a run that follows `plans` in turn after its warm-up, on a host with room to spare.

    `from_cpu` says that the weights start in RAM.
    """
    arena, uses, tensors = _Arena(), warm_up.first_plan.uses, warm_up.first_plan.trace.tensors
    # If nothing had to move, the weights' first copies go back to the system.
    at_load = _Arena() if warm_up.first_fits and not uses.sent_at_once else arena
    for tensor in tensors:
        if from_cpu and tensor.kind == "weight":
            at_load.take(tensor.name, tensor.bytes)
    for name, size in uses.staying.items():
        arena.take(name, size)
    away_bytes = warm_up.away_bytes - sum(uses.staying.values())
    # The second iteration makes the state and keeps the first results. No trace knows their next
    # use yet, so they are what leaves, oldest first.
    for index, tensor in enumerate(tensors):
        is_state = tensor.kind == "optimizer_state"
        if tensor.name in uses.staying or index in uses.slices:
            continue
        if is_state:
            arena.give_back(tensor.name.rpartition(".")[0])
        if away_bytes > 0 and (is_state or tensor.saves_seconds):
            arena.take(tensor.name, tensor.bytes, loose=not is_state)
            away_bytes -= tensor.bytes
    for tensor in tensors:
        if tensor.saves_seconds:
            arena.give_back(tensor.name)
    for each in (warm_up.first_plan, *plans):
        each.run(arena)
    return max(at_load.forecast.peak_mapped_bytes, arena.forecast.peak_mapped_bytes)
