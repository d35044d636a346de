"""Turns a dry run into the trace of a step with twinmem's optimizer, and replays that."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from twinmem import _core
from twinmem._core import Trace, TraceBuilder
from twinmem._report.diagnosis import COMPUTE, NOTABLE, TO_DEVICE, bottleneck, homes
from twinmem._tools.plan.cards import Card
from twinmem._tools.plan.dry_run import Activation, Stretch
from twinmem._tools.plan.host_copies import HostCopies, HostUses, WarmUp
from twinmem._traces import replay

# The workspaces of cuBLAS, for the launching thread and for autograd's.
_WORKSPACE_BYTES = 64 << 20


class Weight(NamedTuple):
    elements: int
    dtype: torch.dtype
    #: As it is stored, which for a quantised weight is less than its dtype says.
    nbytes: int


@dataclasses.dataclass(frozen=True)
class Workload:
    """One GPU's part of a step."""

    weights: Mapping[str, Weight]
    fixed_bytes: int
    stretches: list[Stretch]
    passes: int
    gpu: Card
    cpu_elements_per_second: float
    rule: _core.UpdateRule
    #: The results that are kept for the recomputation.
    kept: frozenset[Activation] = frozenset()

    def repeated(self) -> list[Activation]:
        """The results that backward computes again."""
        return [each.returns for each in self.stretches if each.returns and each.returns.seconds]

    def rule_for(self, name: str) -> _core.UpdateRule:
        return self.rule.for_elements(self.weights[name].elements)

    def state_bytes(self, name: str) -> int:
        return self.rule_for(name).state_bytes(
            self.weights[name].dtype, self.weights[name].elements
        )

    def trained(self) -> list[str]:
        """The weights that get a gradient, in the order of their first use."""
        names = {stretch.gradient for stretch in self.stretches} & self.weights.keys()
        used = (name for stretch in self.stretches for name in stretch.unit)
        return [name for name in dict.fromkeys(used) if name in names]


@dataclasses.dataclass(frozen=True)
class Step:
    #: The fields of a `Plan` that describe the step.
    figures: dict[str, Any]
    host_bytes: int
    #: From the step's start until the last weight is updated.
    update_seconds: float
    #: How much of that the link to the device is busy for.
    busy_link_seconds: float
    host_copies: HostCopies


class _Iteration:
    """Each weight is updated just before its first use. The CPU takes those needed last."""

    def __init__(
        self, work: Workload, passes: int, room_bytes: int, cpu_share: float, tuned: bool
    ) -> None:
        self.builder = TraceBuilder(work.gpu.link_bytes_per_second, work.fixed_bytes)
        self.builder.set_recomputes(bool(work.repeated()))
        # For each period: the tensors that exist, the activations among them, all other memory, and
        # the device memory that it must have.
        self.existing_bytes: list[int] = []
        self.activation_bytes: list[int] = []
        self.other_bytes: list[int] = []
        self.needed_bytes: list[int] = []
        # The first period after the last update.
        self.updated_at = 0
        self._work, self._room_bytes = work, room_bytes
        self._sizes: list[int] = []
        self.host_uses = HostUses()
        self._activations: dict[Activation, int] = {}
        self._placed_bytes = 0
        weights, trained = work.weights, work.trained()
        self._ids = {name: self._add(name, each.nbytes, "weight") for name, each in weights.items()}
        self._smallest_id = min(self._ids.values(), key=self._sizes.__getitem__)
        self._gradients = {
            name: self._add(f"{name}.grad", weights[name].nbytes, "gradient") for name in trained
        }
        self._pending = set(trained)
        self._total_bytes = work.fixed_bytes + sum(self._sizes)
        self._total_bytes += sum(map(work.state_bytes, trained))
        elements = [weights[name].elements for name in trained]
        self.on_cpu = {trained[i] for i in _core.choose_for_cpu(elements, cpu_share, tuned)}
        self.host_uses.staying |= {
            name: weights[name].nbytes for name in trained if name in self.on_cpu
        }
        self.host_uses.sent_at_once |= {self._gradients[name] for name in self.on_cpu}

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
        self.existing_bytes.append(self._total_bytes + self._placed_bytes)
        self.activation_bytes.append(self._placed_bytes)
        self.other_bytes.append(other_bytes)
        pinned_bytes = sum(self._sizes[each] for each in itertools.chain(pinned, *uses.values()))
        self.needed_bytes.append(other_bytes + self._work.fixed_bytes + pinned_bytes)

    def _update(self, name: str, other_bytes: int) -> None:
        weight, gradient = self._work.weights[name], self._gradients[name]
        rule, elements = self._work.rule_for(name), weight.elements
        needed = 2 * weight.nbytes + self._work.state_bytes(name)
        room = self._room_bytes - other_bytes - _WORKSPACE_BYTES - self._work.fixed_bytes
        # State that does not fit beside its weight passes through the device in slices.
        stride = elements if name in self.on_cpu or needed <= room else _core.STAGED_ELEMENTS
        if name in self.on_cpu or stride < elements:
            parts = rule.parts(weight.dtype)
            self.host_uses.staying |= {f"{name}.{each.key}": each.bytes(elements) for each in parts}
        for start in range(0, elements, stride):
            count = min(stride, elements - start)
            suffix = "" if count == elements else f"[{start}:]"
            state = [
                self._add(f"{name}.{part.key}{suffix}", part.bytes(count), "optimizer_state")
                for part in rule.parts(weight.dtype)
            ]
            if count < elements:
                self.host_uses.slices.update(state)
            if name not in self.on_cpu:
                # The kernel reads all and writes all but the gradient.
                traffic = 3 * weight.dtype.itemsize * count + 2 * rule.state_bytes(
                    weight.dtype, count
                )
                seconds = traffic / self._work.gpu.memory_bytes_per_second
                self._period(
                    [], seconds, other_bytes, read=[gradient], write=[self._ids[name], *state]
                )
        self.builder.free(gradient)
        self._total_bytes -= weight.nbytes
        self.updated_at = len(self.existing_bytes)

    def _is_period(self, stretch: Stretch) -> bool:
        if activation := stretch.leaves or stretch.returns:
            return not activation.seconds or activation in self._work.kept
        return stretch.gradient in self._gradients

    def _add_unit(self, first: Stretch, rest: list[Stretch], first_pass: bool) -> None:
        names = [name for name in first.unit if name in self._ids]
        for name in names:
            if name in self._pending:
                self._pending.remove(name)
                self._update(name, first.start_bytes)
        periods = [dataclasses.replace(first)]
        for stretch in rest:
            if self._is_period(stretch):
                periods.append(dataclasses.replace(stretch))
            else:
                periods[-1].seconds += stretch.seconds
                periods[-1].peak_bytes = max(periods[-1].peak_bytes, stretch.peak_bytes)
        # A unit may have no weight that moves. A period needs a tensor, so any small one stands in.
        ids = [self._ids[name] for name in names] or [self._smallest_id]
        self._period([], periods[0].seconds, periods[0].peak_bytes, hold=len(periods), read=ids)
        for period in periods[1:]:
            if period.gradient:
                self._add_arrival(period, ids, first_pass)
            else:
                self._add_activation(period, ids)

    def _add_arrival(self, arrival: Stretch, pinned: list[int], first_pass: bool) -> None:
        gradient = self._gradients[str(arrival.gradient)]
        self._total_bytes += self._sizes[gradient] if first_pass else 0
        uses: dict[str, Any] = {"create" if first_pass else "write": [gradient]}
        # Its norm reads it. Adding to it reads two and writes one.
        traffic = (1 if first_pass else 4) * self._sizes[gradient]
        seconds = arrival.seconds + traffic / self._work.gpu.memory_bytes_per_second
        self._period(pinned, seconds, arrival.peak_bytes, **uses)

    def _add_activation(self, period: Stretch, pinned: list[int]) -> None:
        activation = period.leaves or period.returns
        assert activation is not None
        name, size, saves = activation.name, activation.bytes, activation.seconds
        if activation not in self._activations:
            self._sizes.append(size)
            self._activations[activation] = (
                self.builder.add_kept_result(name, size, saves)
                if saves
                else self.builder.add_tensor(name, size, "activation")
            )
        own = [self._activations[activation]]
        if period.leaves:
            self._placed_bytes += size
            copying = 2 * size / self._work.gpu.memory_bytes_per_second if saves else 0
            self._period(pinned, period.seconds + copying, period.peak_bytes, create=own)
        else:
            seconds, other_bytes = max(period.seconds - saves, 0), max(period.peak_bytes - size, 0)
            self._period(pinned, seconds, other_bytes, read=own)
            self.builder.free(own[0])
            self._placed_bytes -= size


@dataclasses.dataclass(frozen=True)
class Needs:
    """What a step takes at its peak, whatever the limit."""

    #: On the device, with all else evicted.
    device_bytes: int
    #: Activations and other memory, on the device and the host together.
    non_model_bytes: int
    #: The same with the model data.
    total_bytes: int
    model_bytes: int


def needs(work: Workload) -> Needs:
    iteration = _Iteration(work, 1, 0, 0, False)
    others = iteration.other_bytes
    return Needs(
        max(iteration.needed_bytes),
        max(map(operator.add, iteration.activation_bytes, others)),
        max(map(operator.add, iteration.existing_bytes, others)),
        max(map(operator.sub, iteration.existing_bytes, iteration.activation_bytes)),
    )


def with_kept_results(work: Workload, peaks: Needs, limit: int, host_bytes: int | None) -> Workload:
    """The workload with the results that a runtime would keep."""
    spare = limit - _core.first_slack_bytes(limit) - peaks.model_bytes - peaks.non_model_bytes
    results, passes = work.repeated(), work.passes
    figures = [(passes * r.seconds, passes * r.flops, passes * r.bytes, r.bytes) for r in results]
    host_bytes = 2**60 if host_bytes is None else host_bytes
    chosen = _core.choose_kept(figures, spare, host_bytes, work.gpu.link_bytes_per_second)
    return dataclasses.replace(work, kept=frozenset(itertools.compress(results, chosen)))


def warm_up(
    work: Workload, peaks: Needs, limit: int, host_bytes: int | None, cpu_share: float
) -> WarmUp:
    """A run makes its first plan before it knows the times, or has made all of the state."""
    trained = work.trained()
    on_cpu = _core.choose_for_cpu(
        [work.weights[name].elements for name in trained], cpu_share, False
    )
    unmade = sum(map(work.state_bytes, set(trained) - {trained[index] for index in on_cpu}))
    slack = _core.first_slack_bytes(limit)
    keeping = with_kept_results(work, peaks, limit, host_bytes)
    iteration = _Iteration(keeping, work.passes, limit - slack, cpu_share, False)
    trace = _core.without_times(iteration.builder.build(limit, slack))
    timeline = replay(trace, timeline=True).timeline
    assert timeline is not None
    most_bytes = max(map(operator.add, iteration.existing_bytes, iteration.other_bytes))
    return WarmUp(
        first_fits=peaks.model_bytes - unmade + peaks.non_model_bytes <= limit - slack,
        away_bytes=most_bytes - (limit - slack),
        first_plan=HostCopies(trace, timeline, iteration.host_uses),
    )


def least_limit(peaks: Needs) -> int:
    """The least memory limit under which each unit's weights fit beside the activations."""
    room = peaks.device_bytes
    limits = range(room, 2 * room)
    first = bisect.bisect_left(limits, room, key=lambda each: each - _core.first_slack_bytes(each))
    return limits[first]


def predict(work: Workload, limit: int, cpu_share: float, tuned: bool = False) -> Step:
    """Replay sees the device alone. The CPU's updates and their copies are added to that."""
    slack = _core.first_slack_bytes(limit)
    iteration = _Iteration(work, work.passes, limit - slack, cpu_share, tuned)
    trace: Trace = iteration.builder.build(limit, slack)
    result = replay(trace, timeline=True)
    assert result.timeline is not None
    periods = result.timeline.periods

    # A gradient goes to the host, and its weight comes back.
    cpu_bytes = sum(work.weights[name].nbytes for name in iteration.on_cpu)
    cpu_elements = sum(work.weights[name].elements for name in iteration.on_cpu)
    replayed = periods[iteration.updated_at].start_seconds
    fetching = sum(
        max(min(span.end_seconds, replayed) - span.start_seconds, 0)
        for span in result.timeline.fetches
    )
    link_seconds = fetching + cpu_bytes / work.gpu.link_bytes_per_second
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
        "offloaded_bytes": result.d2h_bytes_by_kind["activation"],
        "kept_bytes": work.passes * sum(each.bytes for each in work.kept),
        "trace": trace,
    }
    away = (
        existing + other - period.model_bytes - period.non_model_bytes
        for existing, other, period in zip(
            iteration.existing_bytes, iteration.other_bytes, periods, strict=True
        )
    )
    host_bytes = min(max(away) + 2 * cpu_bytes, max(iteration.existing_bytes))
    copies = HostCopies(trace, result.timeline, iteration.host_uses)
    return Step(figures, host_bytes, replayed + delay, link_seconds, copies)


def tune(work: Workload, limit: int, without_cpu: Step) -> list[Step]:
    """The steps at the CPU shares that the optimizer would have in turn. It settles on the last."""
    weights = [work.weights[name] for name in work.trained()]
    if not weights or not without_cpu.figures["homes"]["optimizer_state"]["moving"]:
        return [without_cpu]
    rate, balance = work.gpu.link_bytes_per_second, _core.CpuShareBalance()
    state_bytes = sum(work.rule.link_bytes_saved(each.dtype, each.elements) for each in weights)
    weight_bytes = sum(each.nbytes for each in weights)

    def times(step: Step) -> dict[str, float]:
        saved = balance.link_bytes_saved(state_bytes, weight_bytes, step.busy_link_seconds * rate)
        return {
            "busy_link_seconds": step.busy_link_seconds,
            "link_seconds": saved / rate,
            "cpu_seconds": sum(each.elements for each in weights) / work.cpu_elements_per_second,
        }

    balance.guess(**times(without_cpu))
    steps: list[Step] = []
    while not balance.settled:
        if not steps or steps[-1].figures["cpu_share"] != balance.share:
            steps.append(predict(work, limit, balance.share, tuned=True))
        figures = steps[-1].figures
        balance.record(
            step_seconds=figures["step_seconds"],
            update_seconds=steps[-1].update_seconds,
            stall_seconds=min(figures["stall_seconds"], steps[-1].update_seconds),
            **times(steps[-1]),
        )
    return steps
