"""Lets twinmem's optimizers take DTensors. The core updates each rank's local tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from twinmem import _core
from twinmem._errors import InvalidArgumentError
from twinmem._leaves import check_plain
from twinmem._sharding.node import widest_mesh
from twinmem._torch import dtensors, internals
from twinmem._torch.dtensors import is_dtensor, local_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Groups = Sequence[tuple[Sequence[torch.Tensor], _core.UpdateRule]]
Parts = Sequence[tuple[str, torch.Tensor]]


class LocalUpdates:
    """The calls of `_core.DeferredUpdates` that take weights, for weights that may be DTensors.

    The state of a DTensor is shown as DTensors, so `torch.distributed.checkpoint` can cut it anew.
    """

    def __init__(self, core: _core.DeferredUpdates, accumulates_in_fp32: bool) -> None:
        self._core = core
        self._accumulates_in_fp32 = accumulates_in_fp32
        self._weights: dict[int, torch.Tensor] = {}
        #: The tensor by which the core knows each DTensor.
        self._locals: dict[int, torch.Tensor] = {}
        self._described: set[int] = set()
        self._mesh: DeviceMesh | None = None

    def _local(self, weight: torch.Tensor) -> torch.Tensor:
        if not is_dtensor(weight):
            return weight
        self._weights[id(weight)] = weight
        present = local_of(weight)
        known = self._locals.setdefault(id(weight), present)
        if known is not present:
            # `Module.to` and `to_empty` give a DTensor another local tensor. The state must stay.
            if known.is_meta:
                _core.assign_data(known, present)
            else:
                known.data = present
            dtensors.set_local(weight, known)
        return known

    def _localised(self, groups: Groups) -> Groups:
        return [([self._local(weight) for weight in weights], rule) for weights, rule in groups]

    def has(self, weight: torch.Tensor) -> bool:
        return self._core.has(self._local(weight))

    def add(self, groups: Groups) -> None:
        weights = [weight for each, _ in groups for weight in each]
        if self._accumulates_in_fp32 and any(map(is_dtensor, weights)):
            raise InvalidArgumentError(
                "accumulate_in_fp32 does not work with DTensors, whose gradients PyTorch makes. "
                "Give fully_shard a MixedPrecisionPolicy with reduce_dtype=torch.float32"
            )
        self._core.add(self._localised(groups))
        self._weights |= {id(weight): weight for weight in weights}
        self._describe()

    def _describe(self) -> None:
        """Tells the core what each trained weight is a part of, and how many ranks hold that."""
        if not self._locals:
            return
        trained = [each for each in self._weights.values() if each.requires_grad]
        if all(id(each) in self._described for each in trained):
            return
        mesh = widest_mesh(trained)
        if mesh is None:
            return
        if mesh is not self._mesh:
            self._mesh, self._described = mesh, set()
            self._core.set_sum_over_ranks(functools.partial(_sum_over, mesh))
        for weight in (each for each in trained if id(each) not in self._described):
            local = self._local(weight)
            if not self._core.has(local):
                continue
            if is_dtensor(weight):
                _check_within(dtensors.mesh_of(weight), mesh)
                begin = sum(map(math.prod, zip(dtensors.offsets_of(weight), weight.stride())))  # noqa: B905
                replicas = mesh.size() // math.prod(dtensors.cuts_of(weight))
                # FSDP2 keeps one more tensor on a shard's memory.
                self._core.set_local_shard(
                    local, weight.shape, begin, _granule(weight), replicas, 1
                )
            else:
                self._core.set_local_shard(local, weight.shape, 0, 0, mesh.size(), 0)
            self._described.add(id(weight))

    def step(self, groups: Groups, gradient_scale: torch.Tensor | None) -> None:
        if not self._locals and not any(is_dtensor(w) for weights, _ in groups for w in weights):
            self._core.step(groups, gradient_scale)
            return
        self.add(groups)
        sharded = [w for weights, _ in groups for w in weights if is_dtensor(w)]
        try:
            for weight in (each for each in sharded if each.grad is not None):
                local_of(weight).grad = _cut_as(weight.grad, weight)
            self._core.step(self._localised(groups), gradient_scale)
        finally:
            for weight in sharded:
                local_of(weight).grad = None
        internals.count_writes([each for each in sharded if each.grad is not None])

    def local_state(self, weight: torch.Tensor) -> tuple[int, Parts]:
        return self._core.state(self._local(weight))

    def state(self, weight: torch.Tensor, blocks: dict[str, int]) -> tuple[int, Parts]:
        """`blocks` has, by key, the elements of a weight that one item of a part stands for."""
        step, parts = self.local_state(weight)
        if not is_dtensor(weight):
            return step, parts
        return step, [(key, _shown(weight, part, blocks.get(key, 1))) for key, part in parts]

    def accept_weight(self, weight: torch.Tensor) -> None:
        self._core.accept_weight(self._local(weight))

    def check_state(self, weight: torch.Tensor, parts: Parts) -> None:
        self._core.check_state(self._local(weight), _local_parts(weight, parts))

    def load_state(self, weight: torch.Tensor, step: int, parts: Parts, saved: bool) -> None:
        self._core.load_state(self._local(weight), step, _local_parts(weight, parts), saved)


def _sum_over(mesh: DeviceMesh, values: torch.Tensor) -> None:
    total = values.clone()
    for group in mesh.get_all_groups():
        if group.size() > 1:
            dist.all_reduce(total, group=group)
    values.copy_(total)


def _check_within(mesh: DeviceMesh, widest: DeviceMesh) -> None:
    if mesh is widest or set(mesh.mesh.flatten().tolist()) <= set(widest.mesh.flatten().tolist()):
        return
    raise InvalidArgumentError(
        f"twinmem's optimizer has weights on {mesh} and on {widest}, and neither has all the "
        "ranks, so it cannot tell their joint norm. Use an optimizer for each mesh"
    )


def _granule(weight: torch.Tensor) -> int:
    """A number that divides the length of each rank's rows. Blocks of state must lie within rows,
    since their scales are shown as a matrix that is cut as the weight is."""
    cuts = dtensors.cuts_of(weight)
    if not cuts:
        return 0
    within_row = 0 if weight.dim() == 1 else 1
    if math.prod(cuts[within_row + 1 :]) > 1 or weight.shape[within_row] % cuts[within_row]:
        return 1
    return math.prod(weight.shape[within_row:]) // cuts[within_row]


def _in_blocks(shape: Sequence[int], block: int) -> tuple[int, ...]:
    return (shape[0] // block,) if len(shape) == 1 else (shape[0], math.prod(shape[1:]) // block)


def _shown(weight: torch.Tensor, part: torch.Tensor, block: int) -> torch.Tensor:
    if part.dtype == torch.int16:
        # No collective carries this type, and a whole state dict is gathered. The bits stay.
        part = part.view(torch.bfloat16)
    if block == 1:
        return dtensors.cut_like(weight, part, tuple(weight.shape))
    own = part.view(_in_blocks(local_of(weight).shape, block))
    return dtensors.cut_like(weight, own, _in_blocks(weight.shape, block))


def _cut_as(value: Any, weight: Any) -> torch.Tensor:
    """This rank's part of a DTensor, if that were cut as `weight` is."""
    if value.placements != weight.placements:
        value = value.redistribute(placements=weight.placements)
    return dtensors.arrived_local(value)


def _local_parts(weight: torch.Tensor, parts: Parts) -> Parts:
    local = [(key, _local_part(weight, key, value)) for key, value in parts]
    for key, value in (pair for pair in local if pair[0] != "step"):
        check_plain(
            f"the state's {key}",
            value,
            "which twinmem's optimizers cannot read. Load it into the optimizer that made it",
        )
    return local


def _local_part(weight: torch.Tensor, key: str, value: torch.Tensor) -> torch.Tensor:
    if is_dtensor(weight) and key != "step":
        if not is_dtensor(value):
            raise InvalidArgumentError(
                f"the {key} of a DTensor must be a DTensor too. Load a whole state dict with "
                "set_optimizer_state_dict of torch.distributed.checkpoint.state_dict"
            )
        local = _cut_as(value, weight)
        value = local if value.shape == weight.shape else local.reshape(-1)
        # Only `_shown` makes such a remainder. A plain one in bf16 has been cast, and is useless.
        if key == "remainder" and value.dtype == torch.bfloat16:
            return value.view(torch.int16)
    return value
