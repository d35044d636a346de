"""Whether one set of options fits."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch

from twinmem._tools.plan.disk import DiskTraffic, disk_traffic
from twinmem._tools.plan.job import Options, pass_of
from twinmem._tools.plan.observing import Observed, observe
from twinmem._tools.plan.ranks import share_of
from twinmem._tools.plan.step import Needs, Step, Workload, least_limit, needs, predict
from twinmem._tools.plan.subject import Subject
from twinmem._tools.rules import rule_of


class Trial:
    """Each figure is worked out when it is first read."""

    def __init__(self, subject: Subject, options: Options, free_ram_bytes: int) -> None:
        self.subject, self.options, self._free_ram_bytes = subject, options, free_ram_bytes
        self.card, self.limit = options.card(), options.device_bytes()
        self.host_limit = options.host_bytes(free_ram_bytes)
        self.disk = options.disk_below()
        self.each_pass = pass_of(subject, options)
        #: Whether a very long dry run raises `TooManyOpsError`.
        self.gives_up = False

    def changed(self, **changes: Any) -> Trial:
        options = dataclasses.replace(self.options, **changes)
        return Trial(self.subject, options, self._free_ram_bytes)

    @functools.cached_property
    def observed(self) -> Observed:
        return observe(self.subject, self.each_pass, self.gives_up)

    @functools.cached_property
    def work(self) -> Workload:
        seen, options = self.observed, self.options
        whole = Workload(
            seen.weights,
            seen.fixed_bytes,
            seen.stretches,
            options.micro_batches,
            self.card,
            options.cpu_rate(),
            rule_of(options.optimizer),
        )
        return share_of(whole, options.gpus)

    @functools.cached_property
    def needs(self) -> Needs:
        return needs(self.work)

    @functools.cached_property
    def least_device_bytes(self) -> int:
        return least_limit(self.needs)

    @property
    def first_cpu_share(self) -> float:
        return 0 if self.options.cpu_share == "auto" else self.options.cpu_share

    @functools.cached_property
    def leanest(self) -> Step:
        """The step that keeps no results. A device that is too small is taken to just suffice."""
        return predict(self.work, max(self.limit, self.least_device_bytes), self.first_cpu_share)

    @property
    def building_bytes(self) -> int:
        """Each of several ranks builds the whole model before it keeps only its share."""
        if self.options.gpus == 1 or self.options.built_on_gpu:
            return 0
        return self.options.gpus * sum(each.nbytes for each in self.observed.weights.values())

    @property
    def least_host_bytes(self) -> int:
        return max(self.options.gpus * self.leanest.host_bytes, self.building_bytes)

    @property
    def fits_device(self) -> bool:
        return self.limit >= self.least_device_bytes

    @functools.cached_property
    def disk_traffic(self) -> DiskTraffic | None:
        """What a disk would have to do for all ranks together, or None if the host suffices."""
        gpus, weights = self.options.gpus, self.observed.weights.values()
        if self.host_limit is None or gpus * self.leanest.host_bytes <= self.host_limit:
            return None
        trained = self.observed.trained_parameters
        # Ranks are taken to build the whole model, so their shares have no file of their own.
        frozen = sum(each.nbytes for each in weights) - 2 * trained if gpus == 1 else 0
        return disk_traffic(
            gpus * self.leanest.host_bytes - self.host_limit,
            max(frozen, 0),
            rule_of(self.options.optimizer).state_bytes(torch.bfloat16, trained),
            self.options.micro_batches,
        )

    @property
    def fits(self) -> bool:
        if not self.fits_device or self.host_limit is None:
            return self.fits_device
        if self.disk is not None and (traffic := self.disk_traffic) is not None:
            largest = self.options.gpus * max(each.nbytes for each in self.work.weights.values())
            return (
                traffic.room_bytes <= self.disk.room_bytes
                and max(largest, self.building_bytes) <= self.host_limit
            )
        # This bound spares most trials that fail their replay.
        beyond_device = self.options.gpus * (self.needs.total_bytes - self.limit)
        return beyond_device <= self.host_limit and self.least_host_bytes <= self.host_limit
