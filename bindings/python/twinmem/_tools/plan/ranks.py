"""Turns the workload of a whole model into that of one of the ranks that shard it."""

from __future__ import annotations

import dataclasses
import itertools

from twinmem._tools.plan.step import Weight, Workload


def share_of(work: Workload, ranks: int) -> Workload:
    """While a unit runs, its weights are whole and the next unit's are being gathered. In backward,
    its gradients collect whole and the last unit's are being reduced. The unit lasts at least as
    long as those collectives. All ranks are on one host, and divide its CPU."""
    if ranks == 1:
        return work
    stretches = [dataclasses.replace(each) for each in work.stretches]
    starts = [index for index, stretch in enumerate(stretches) if stretch.unit]
    visits = [stretches[a:b] for a, b in itertools.pairwise([*starts, len(stretches)])]

    def whole_bytes(names: list[str]) -> int:
        return sum(work.weights[name].nbytes for name in names if name in work.weights)

    gathered = [whole_bytes(visit[0].unit) for visit in visits]
    reduced = [whole_bytes([each.gradient for each in visit if each.gradient]) for visit in visits]
    for index, visit in enumerate(visits):
        in_flight = gathered[(index + 1) % len(visits)] + reduced[index - 1]
        for stretch in visit:
            stretch.start_bytes += in_flight
            stretch.peak_bytes += in_flight + gathered[index] + reduced[index]
        sending = in_flight * (ranks - 1) / ranks / work.gpu.peer_bytes_per_second
        visit[0].seconds += max(sending - sum(each.seconds for each in visit), 0)

    def share(weight: Weight) -> Weight:
        elements = -(-weight.elements // ranks)
        return Weight(elements, weight.dtype, elements * weight.dtype.itemsize)

    return dataclasses.replace(
        work,
        weights={name: share(weight) for name, weight in work.weights.items()},
        stretches=stretches,
        cpu_elements_per_second=work.cpu_elements_per_second / ranks,
    )
