"""Warns of lasting device memory that a runtime cannot move, once for each kind of owner."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator

import torch
from torch.optim import Optimizer

from twinmem import _core
from twinmem._checkpoint.parts import some_of
from twinmem._leaves import leaves
from twinmem._members import Members
from twinmem._optim.deferred import DeferredOptimizer
from twinmem._optim.managed import ManagedOptimizers
from twinmem._tensors import tensors_in
from twinmem._torch import internals

_STATE_WAY_OUT = (
    "twinmem moves only tensors that are values of optimizer.state[weight], and not those in "
    "lists. Leave that much room, or use an optimizer such as twinmem.optim.AdamW"
)


class Escapes:
    def __init__(
        self,
        core: _core.Runtime,
        members: Members,
        managed: ManagedOptimizers,
        seen_optimizers: Collection[Optimizer],
    ) -> None:
        self._core, self._members, self._managed = core, members, managed
        self._seen_optimizers = seen_optimizers
        self._warned: set[str] = set()
        self._forwards = self._forwards_after_a_step = 0
        self._versions: set[int] = set()
        self._watched = [weight for weight in members.parameters() if weight.requires_grad][-1:]
        self._check_vllm()

    def before_forward(self) -> None:
        """It looks ever more rarely. A change to the model also shows as an unsteady iteration."""
        self._forwards += 1
        if self._watched:
            self._remind()
        if self._forwards.bit_count() == 1 and self._core.trains_here:
            self.look()

    def stop_reminding(self) -> None:
        """The loop has an optimizer or ends its iterations, so it is set up as intended."""
        self._watched.clear()

    def look(self) -> None:
        self._check_vllm()
        self._check_weights()
        for step in self._managed.steps:
            owner = f"The state of {type(step.optimizer).__name__}"
            if owner not in self._warned and (size := self._state_bytes([step.optimizer])):
                self._warn(owner, size, _STATE_WAY_OUT)
        in_hooks = any(map(internals.has_post_accumulate_hooks, self._members.parameters()))
        if in_hooks or not self._watched:
            self._check_other_optimizers()

    def _warn(self, owner: str, size: int, way_out: str, names: str = "") -> None:
        if owner not in self._warned:
            self._warned.add(owner)
            message = f"{owner}{names} keeps {_core.format_bytes(size)} on the device. {way_out}"
            warnings.warn(message, stacklevel=1)

    def _loose(self, tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        device = self._core.device.torch_device
        for tensor in tensors:
            if internals.can_flatten(tensor):
                yield from self._loose(internals.flatten(tensor)[0].values())
            elif tensor.dim() > 0 and tensor.device == device and not self._core.holds(tensor):
                yield tensor

    def _bytes(self, tensors: Iterable[torch.Tensor]) -> int:
        dense = {id(each): each for each in self._loose(tensors) if each.layout == torch.strided}
        return sum(each.nbytes for each in dense.values())

    def _state_bytes(self, optimizers: Iterable[Optimizer]) -> int:
        # twinmem's own keep their state in the runtime, and reading it would run their updates.
        states = [each.state for each in optimizers if not isinstance(each, DeferredOptimizer)]
        # The core warns of views of a shared buffer by itself.
        tensors = tensors_in(states)
        return self._bytes(each for each in tensors if not self._core.taken_as(each))

    def _check_weights(self) -> None:
        by_kind: dict[str, dict[str, torch.Tensor]] = {}
        for name, weight in self._members.named_parameters():
            for leaf in filter(internals.dispatches, leaves(weight)):
                by_kind.setdefault(type(leaf).__name__, {})[name] = leaf
        for kind, weights in by_kind.items():
            way_out = "It has no __tensor_flatten__, so twinmem cannot move it. Leave it room"
            if size := self._bytes(weights.values()):
                self._warn(f"The weight class {kind}", size, way_out, f" ({some_of(weights)})")

    def _other_optimizers(self) -> list[Optimizer]:
        managed = {step.optimizer for step in self._managed.steps}
        states = {id(each.state) for each in managed if not isinstance(each, DeferredOptimizer)}
        own = {id(weight) for weight in self._members.parameters()}
        return [
            each
            for each in list(self._seen_optimizers)
            if each not in managed
            and not isinstance(each, DeferredOptimizer)
            and id(each.state) not in states
            and any(id(weight) in own for group in each.param_groups for weight in group["params"])
        ]

    def _check_other_optimizers(self) -> None:
        others = self._other_optimizers()
        if size := self._state_bytes(others):
            self.stop_reminding()
            kinds = some_of(sorted({type(each).__name__ for each in others}))
            self._warn(
                "Optimizer state that is not managed",
                size,
                "Pass each optimizer to rt.manage_optimizer, even one that steps in a hook",
                f" (of {len(others)} {kinds})",
            )

    def _remind(self) -> None:
        """Weights that change between forwards again and again are being trained.

        A fused optimizer raises no version, so the forwards after an optimizer's step count too.
        """
        self._versions.update(
            internals.version_of(w) for w in self._watched if not w.is_inference()
        )
        self._forwards_after_a_step += bool(self._seen_optimizers and self._other_optimizers())
        if len(self._versions) <= 4 and self._forwards_after_a_step < 4:
            return
        self.stop_reminding()
        self._warned.add("Optimizer state that is not managed")
        size = _core.format_bytes(self._state_bytes(self._other_optimizers()))
        warnings.warn(
            "the model is being trained, but twinmem has no optimizer and no iteration has "
            f"ended, so optimizer state ({size}) stays on the device. "
            "Call rt.manage_optimizer(optimizer), or use twinmem.managed_trainer",
            stacklevel=1,
        )

    def _check_vllm(self) -> None:
        if "vllm" not in sys.modules or "vllm" in self._warned:
            return
        settings = (os.environ.get(f"PYTORCH_{infix}ALLOC_CONF", "") for infix in ("", "CUDA_"))
        if self._core.device.torch_device.type != "cuda" or "expandable_segments" in "".join(
            settings
        ):
            return
        self._warned.add("vllm")
        warnings.warn(
            "twinmem turns on the allocator's expandable segments, but vLLM's sleep mode looks for "
            "them only in the environment, and cannot free memory with them. To use sleep mode, "
            "start the process with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False",
            stacklevel=1,
        )
