"""The private names of FSDP2. A *group* is the weights that one call of `fully_shard` took."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from twinmem._torch import dtensors
from twinmem._torch.internals import storage_key
from twinmem._torch.patches import Patch


class Shard:
    """One weight of a group. FSDP2 refers to its memory twice: by the DTensor's local tensor, and
    by a flat tensor that is padded to the same length on all ranks."""

    def __init__(self, param: Any) -> None:
        self._param = param

    @property
    def weight(self) -> torch.Tensor:
        weight: torch.Tensor = self._param.sharded_param
        return weight

    @property
    def padded(self) -> torch.Tensor:
        padded: torch.Tensor = self._param._sharded_param_data
        return padded

    @property
    def offloaded(self) -> bool:
        return bool(self._param.offload_to_cpu)

    def slots(self) -> Iterator[tuple[nn.Module, str]]:
        """Where the model has it. While the group is gathered, another Parameter is there."""
        info = self._param._module_info
        yield info.module, info.param_name
        yield from zip(info.shared_modules, info.shared_param_names, strict=True)

    def loosen(self) -> None:
        """Has the two tensors share their memory with no third, which would keep it alive."""
        self._param.reset_sharded_param()
        if (local := dtensors.local_of(self.weight)).numel() == 0:
            local.data = torch.empty_like(local)
        if self.padded._base is not None:
            self._param._sharded_param_data = self.padded.data
        if (local := dtensors.local_of(self.weight))._base is not None:
            dtensors.set_local(self.weight, local.data)

    def keep_padding(self) -> Patch:
        """FSDP2 pads a shard anew whenever it cannot tell by their addresses that the two tensors
        are one memory. An address says nothing of a tensor that moves."""
        reset = self._param.reset_sharded_param

        def reset_if_replaced() -> None:
            module, key = next(self.slots())
            present = dtensors.local_of(getattr(module, key))
            same = present.numel() == 0 or storage_key(present) == storage_key(self.padded)
            if getattr(module, key) is not self.weight or not same:
                reset()

        return Patch(self._param, "reset_sharded_param", reset_if_replaced)


class Group:
    def __init__(self, group: Any) -> None:
        self._group = group
        self.key = id(group)
        self.shards = [Shard(param) for param in group.fsdp_params]

    def around(self, method: str, wrapper: Callable[..., None]) -> Patch:
        """`wrapper` is given this group, the original method, and then its arguments."""
        original = getattr(self._group, method)

        @torch.compiler.disable
        def patched(*args: Any, **kwargs: Any) -> None:
            wrapper(self, original, *args, **kwargs)

        return Patch(self._group, method, patched)

    def current_stream(self) -> Any:
        return self._group.device_handle.current_stream()

    def reading_stream(self, async_op: bool) -> Any:
        """The stream on which `unshard` would read the shards now, or None if it would not.

        With one rank they are read later, by plain ops on the current stream.
        """
        group = self._group
        if not group.is_sharded or group._all_gather_result is not None:
            return None
        if getattr(group.mesh_info, "shard_mesh_size", 1) == 1:
            return None
        return group.comm_ctx.get_all_gather_streams(async_op, group._training_state)[0]

    def reduced_event(self) -> Any:
        """After it, the gradients of the last `post_backward` have their values."""
        return self._group._post_reduce_event


def is_fully_sharded(module: nn.Module) -> bool:
    package = sys.modules.get("torch.distributed.fsdp")
    return isinstance(module, getattr(package, "FSDPModule", ()))


def groups_of(model: nn.Module) -> list[Group]:
    found: dict[int, Group] = {}
    for module in filter(is_fully_sharded, model.modules()):
        state = module._get_fsdp_state()  # type: ignore[operator]
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        found |= {id(group): Group(group) for group in groups if group is not None}
    return list(found.values())


def sharded_weights(model: nn.Module) -> dict[tuple[nn.Module, str], torch.Tensor]:
    """The DTensor for each module and key that FSDP2 has taken, whatever is there now."""
    shards = (shard for group in groups_of(model) for shard in group.shards)
    return {slot: shard.weight for shard in shards for slot in shard.slots()}
