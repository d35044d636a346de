"""What a rank needs of a machine that it shares with others: its GPU, its RAM and its cores."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch
import torch.distributed as dist

from twinmem import _core
from twinmem._errors import InvalidArgumentError
from twinmem._torch import dtensors

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")
DeviceLike = str | torch.device | _core.Device


def gpu_of_rank(group: dist.ProcessGroup) -> int:
    """The GPU that the group is bound to, else one that the program chose, else the launcher's."""
    if group.bound_device_id is not None and group.bound_device_id.index is not None:
        return group.bound_device_id.index
    if (current := torch.cuda.current_device()) != 0:
        return current
    for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"):
        if os.environ.get(name, "").isdecimal():
            # A launcher may show each rank only its own GPU.
            return int(os.environ[name]) % torch.cuda.device_count()
    return 0


def device_of_rank(device: DeviceLike, group: dist.ProcessGroup) -> _core.Device:
    """Opens the rank's device. A GPU becomes the current one, which NCCL's calls go by."""
    if str(device) in ("auto", "cuda") and torch.cuda.is_available():
        device = f"cuda:{gpu_of_rank(group)}"
    opened = device if isinstance(device, _core.Device) else _core.Device(device)
    if opened.torch_device.type == "cuda":
        torch.cuda.set_device(opened.torch_device)
    return opened


def widest_mesh(tensors: Iterable[torch.Tensor]) -> DeviceMesh | None:
    """Of the meshes of the DTensors among `tensors`, the one with the most ranks."""
    meshes = (dtensors.mesh_of(each) for each in tensors if dtensors.is_dtensor(each))
    return max(meshes, key=lambda mesh: mesh.size(), default=None)


def device_of_mesh(device: DeviceLike, mesh: DeviceMesh) -> _core.Device:
    """Opens the device that PyTorch's collectives expect the shards on."""
    if str(device) == "auto" and mesh.device_type == "cpu":
        device = "emulated"
    opened = device if isinstance(device, _core.Device) else _core.Device(device)
    expected = torch.device(mesh.device_type)
    if expected.type == "cuda":
        expected = torch.device("cuda", torch.cuda.current_device())
    if opened.torch_device != expected:
        raise InvalidArgumentError(
            f"twinmem was given the device {opened.name}, but this rank's device mesh is on "
            f"{expected}. Leave device out"
        )
    return opened


def from_all(own: T, groups: Sequence[dist.ProcessGroup]) -> list[T]:
    """The value of every rank of a mesh that has these groups for its dimensions."""
    known = [own]
    for group in groups:
        gathered: list[list[T]] = [[] for _ in range(group.size())]
        dist.all_gather_object(gathered, known, group=group)
        known = [each for some in gathered for each in some]
    return known


class NodeShare:
    """This rank's part of its machine, for ranks whose collectives are PyTorch's.

    Making one is collective. It warms the collectives up, while the device still has room.
    """

    def __init__(
        self,
        groups: Sequence[dist.ProcessGroup],
        device: _core.Device,
        weights: Iterable[torch.Tensor],
    ) -> None:
        for group in groups:
            _core.warm_up_collectives(group, device)
        freed_bytes = sum(local.nbytes for local in map(dtensors.local_of, weights) if local.is_cpu)
        own = (dist.get_rank(), _core.describe_host(device, freed_bytes))
        views = sorted(from_all(own, groups))
        self._allowance = _core.divide_host([view for _, view in views], views.index(own))
        #: None for a rank that is alone on its machine.
        self.host_limit = self._allowance.host_limit_bytes

    def keep_to_cores(self, until: contextlib.ExitStack) -> None:
        until.enter_context(self._allowance.take_cores())
