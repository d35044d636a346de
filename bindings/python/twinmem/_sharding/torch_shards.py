"""Places the shards of a model that PyTorch shards, by FSDP2 or by tensor parallelism.

FSDP2 reads shards and writes gradients on streams of its own, so that its collectives overlap
compute. If twinmem fetched or updated a tensor there, that stream would have to wait for all
compute so far, and memory would end up in its pool. So twinmem works on the compute stream only:

- Before an all-gather it pins the group's shards, and FSDP2's stream waits for just that. In a
  forward pass it pins one group ahead, so that the wait does not include the running layer.
- FSDP2 makes a group's gradients as views of one buffer. One group later, when the compute stream
  has to wait for that reduction anyway, each gets memory of its own or is added to the earlier one.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from twinmem import _core
from twinmem._errors import InvalidArgumentError, OutOfMemoryError
from twinmem._leaves import Named
from twinmem._runtime.units import Hook
from twinmem._torch import dtensors, fsdp, internals
from twinmem._torch.patches import Undoable


def padded_shards(model: nn.Module, prefix: str = "") -> Named:
    """FSDP2's second tensor for each shard. The core must take it together with the first."""
    groups = fsdp.groups_of(model)
    paths = {module: path for path, module in model.named_modules(prefix=prefix)} if groups else {}
    named = []
    for shard in (shard for group in groups for shard in group.shards):
        module, key = next(shard.slots())
        name = f"{paths.get(module, '')}.{key}".lstrip(".")
        if shard.offloaded:
            raise InvalidArgumentError(
                f"{name} is under FSDP2's CPUOffloadPolicy, but twinmem does the offloading. "
                "Leave offload_policy out"
            )
        if getattr(module, key) is shard.weight:
            shard.loosen()
        named.append((name, shard.padded))
    return named


@dataclasses.dataclass
class _Pinned:
    group: fsdp.Group
    pins: contextlib.ExitStack
    ready: Any


@dataclasses.dataclass
class _Reduced:
    """The gradients of one reduction, each with its weight and the DTensor that it belongs in."""

    group: fsdp.Group
    event: Any
    gradients: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]


class TorchShards:
    """Follows the DTensors of one root module, until `remove`."""

    def __init__(self, core: _core.Runtime, root: nn.Module, prefix: str) -> None:
        self._core, self._root, self._prefix = core, root, prefix
        self._in_forward = False
        self._last: fsdp.Group | None = None
        self._successors: dict[int, fsdp.Group] = {}
        self._ahead: _Pinned | None = None
        self._reduced: _Reduced | None = None
        self._handles: list[Undoable] = []
        groups = fsdp.groups_of(root)
        for group in groups:
            self._handles += [
                group.around("unshard", self._unshard),
                group.around("post_backward", self._post_backward),
                group.around("finalize_backward", self._finalize_backward),
                *(shard.keep_padding() for shard in group.shards),
            ]
        if groups:
            self._handles += [
                root.register_forward_pre_hook(Hook(self._enter), prepend=True),
                root.register_forward_hook(Hook(self._leave), always_call=True),
            ]
        by_fsdp = {id(shard.weight) for group in groups for shard in group.shards}
        for weight in filter(dtensors.is_dtensor, root.parameters()):
            if weight.requires_grad and id(weight) not in by_fsdp:
                self._handles.append(weight.register_post_accumulate_grad_hook(self._take_gradient))

    def remove(self) -> None:
        self.settle()
        while self._handles:
            self._handles.pop().remove()

    def settle(self) -> None:
        self._unpin_ahead()
        self._take_reduced()

    def _enter(self, _inputs: object) -> None:
        self._take_reduced()
        self._in_forward, self._last = True, None

    def _leave(self, _inputs: object, _output: object) -> None:
        self._in_forward = False
        self._unpin_ahead()

    def _pin(self, group: fsdp.Group) -> _Pinned:
        pins = contextlib.ExitStack()
        pins.enter_context(self._core.use([shard.padded for shard in group.shards], False))
        return _Pinned(group, pins, group.current_stream().record_event())

    def _unpin_ahead(self) -> None:
        if self._ahead is not None:
            self._ahead.pins.close()
            self._ahead = None

    def _take_replaced(self, group: fsdp.Group) -> None:
        """A load with `assign=True` gives FSDP2 new shards."""
        if all(self._core.holds(s.padded) or s.padded.numel() == 0 for s in group.shards):
            return
        padded = padded_shards(self._root, self._prefix)
        shards = [shard for each in fsdp.groups_of(self._root) for shard in each.shards]
        own = [(n, dtensors.local_of(s.weight)) for (n, _), s in zip(padded, shards, strict=True)]
        self._core.take_more(own + padded, [])

    def _unshard(
        self, group: fsdp.Group, unshard: Callable[[bool], None], async_op: bool = False
    ) -> None:
        self._take_replaced(group)
        reader = group.reading_stream(async_op)
        if reader is None:
            unshard(async_op)
            return
        if self._ahead is not None and self._ahead.group is not group:
            self._unpin_ahead()
        pinned, self._ahead = self._ahead or self._pin(group), None
        with pinned.pins:
            reader.wait_event(pinned.ready)
            try:
                with dtensors.hidden_from_twinmem():
                    unshard(async_op)
            finally:
                group.current_stream().wait_stream(reader)
        if self._in_forward:
            self._pin_successor(group)

    def _pin_successor(self, group: fsdp.Group) -> None:
        if self._last is not None:
            self._successors[self._last.key] = group
        self._last = group
        following = self._successors.get(group.key)
        if following and sum(s.padded.nbytes for s in following.shards) <= self._core.batch_bytes:
            with contextlib.suppress(OutOfMemoryError):
                self._ahead = self._pin(following)

    def _post_backward(
        self, group: fsdp.Group, post_backward: Callable[..., None], *unused: object
    ) -> None:
        if self._reduced is not None and self._reduced.group is group:
            self._take_reduced()
        weights = [shard.weight for shard in group.shards]
        # A hook of the user's must see the whole sum, so there FSDP2 adds to the gradient itself.
        aside = [None if internals.has_post_accumulate_hooks(w) else w.grad for w in weights]
        for weight, earlier in zip(weights, aside, strict=True):
            if earlier is not None:
                weight.grad = None
        gradients = []
        try:
            post_backward(*unused)
        finally:
            for weight, earlier in zip(weights, aside, strict=True):
                new = weight.grad
                if new is not None and not self._core.holds(dtensors.local_of(new)):
                    gradients.append((weight, new, new if earlier is None else earlier))
                if earlier is not None:
                    weight.grad = earlier
        if gradients:
            try:
                self._take_reduced()
            finally:
                self._reduced = _Reduced(group, group.reduced_event(), gradients)

    def _finalize_backward(self, _group: fsdp.Group, finalize: Callable[[], None]) -> None:
        finalize()
        self._take_reduced()

    @torch.no_grad()
    def _take_reduced(self) -> None:
        reduced, self._reduced = self._reduced, None
        if reduced is None:
            return
        if reduced.event is not None:
            reduced.group.current_stream().wait_event(reduced.event)
        for weight, new, total in reduced.gradients:
            if total is new:
                dtensors.set_local(total, dtensors.local_of(new).clone())
            else:
                dtensors.local_of(total).add_(dtensors.local_of(new))
            own, gradient = dtensors.local_of(weight), dtensors.local_of(total)
            self._core.take_local_gradient(own, gradient, total is new)

    @torch.compiler.disable
    def _take_gradient(self, weight: torch.Tensor) -> None:
        if dtensors.is_dtensor(weight.grad):
            gradient = dtensors.arrived_local(weight.grad)
            self._core.take_local_gradient(dtensors.local_of(weight), gradient, True)
