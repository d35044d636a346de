"""The private names of DTensor. It is imported only once the program has one."""

from __future__ import annotations

import functools
import inspect
from typing import TYPE_CHECKING, Any

import torch

from twinmem._errors import StateError
from twinmem._torch.patches import Patch

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_KEY = torch._C._dispatch_key_parse("DeferredInit")


def is_dtensor(value: object) -> bool:
    kind = type(value)
    return kind.__name__ == "DTensor" and kind.__module__.startswith("torch.")


def local_of(tensor: Any) -> torch.Tensor:
    """The very tensor inside a DTensor, where `to_local` may give a view. Any other is its own."""
    local: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def set_local(dtensor: Any, local: torch.Tensor) -> None:
    dtensor._local_tensor = local


def arrived_local(dtensor: Any) -> torch.Tensor:
    """`local_of`, once the collective that makes it has ended."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    if isinstance(dtensor._local_tensor, AsyncCollectiveTensor):
        set_local(dtensor, dtensor._local_tensor.wait())
    return local_of(dtensor)


def mesh_of(dtensor: Any) -> DeviceMesh:
    mesh: DeviceMesh = dtensor.device_mesh
    return mesh


def is_partial(tensor: Any) -> bool:
    """Whether the ranks hold terms of a sum, so that an op on it may be a collective."""
    return is_dtensor(tensor) and any(each.is_partial() for each in tensor.placements)


def cuts_of(dtensor: Any) -> list[int]:
    """Into how many parts the ranks cut each dimension."""
    cuts = [1] * dtensor.dim()
    for size, placement in zip(mesh_of(dtensor).shape, dtensor.placements, strict=True):
        if not placement.is_replicate() and not placement.is_partial():
            cuts[placement.dim] *= size
    return cuts


def offsets_of(dtensor: Any) -> tuple[int, ...]:
    """Where this rank's block begins in each dimension."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if local_of(dtensor).numel() == 0:
        return (0,) * int(dtensor.dim())
    mesh, placements = mesh_of(dtensor), dtensor.placements
    return tuple(compute_local_shape_and_global_offset(dtensor.shape, mesh, placements)[1])


def cut_like(dtensor: Any, local: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """A DTensor of `shape` around `local` itself, which the ranks share as they do `dtensor`."""
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    strides = torch.empty(shape, device="meta").stride()
    meta = TensorMeta(torch.Size(shape), strides, local.dtype)
    spec = DTensorSpec(mesh_of(dtensor), tuple(dtensor.placements), tensor_meta=meta)
    made: torch.Tensor = type(dtensor)(local, spec, requires_grad=False)
    return made


def hidden_from_twinmem() -> Any:
    """Inside this context, ops on managed tensors run unseen. They must be pinned."""
    return torch._C._SetExcludeDispatchKeyGuard(_KEY, True)


class _Revealing:
    """Stands for `DTensor.__torch_dispatch__`, and shows the op to twinmem's key again.

    PyTorch hides the ops inside a subclass from the higher dispatch keys. For a DTensor it looks
    this method up, but then runs C++ in its place, so the look-up has to do the work. The guard
    that hid the key puts all back when the op ends.
    """

    def __init__(self, original: Any) -> None:
        self._original = original
        self.has_revealed = False

    def __get__(self, tensor: object, kind: type | None = None) -> Any:
        if tensor is not None and torch._C._dispatch_tls_is_dispatch_key_excluded(_KEY):
            torch._C._dispatch_tls_set_dispatch_key_excluded(_KEY, False)
            self.has_revealed = True
        return self._original.__get__(tensor, kind)


@functools.cache
def _revealing(kind: type) -> _Revealing:
    revealing = _Revealing(inspect.getattr_static(kind, "__torch_dispatch__"))
    Patch(kind, "__torch_dispatch__", revealing)
    return revealing


def see_ops_inside(dtensor: torch.Tensor) -> None:
    """Has twinmem see the ops on the local tensors of all DTensors from now on."""
    revealing = _revealing(type(dtensor))
    if not revealing.has_revealed:
        dtensor.detach()
    if not revealing.has_revealed:
        raise StateError(
            f"twinmem cannot see the ops on the DTensors of PyTorch {torch.__version__}. Upgrade "
            "twinmem, or shard with manage(..., process_group=...)"
        )
