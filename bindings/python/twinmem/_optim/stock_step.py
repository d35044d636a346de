"""Runs the step of a stock optimizer under a runtime, and hands the core its state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from twinmem import _core
from twinmem._errors import InvalidArgumentError
from twinmem._torch import internals
from twinmem._torch.patches import patch_method

Group = dict[str, Any]

# The optimizers that update each parameter on its own, with the parameter-sized tensors that they
# keep. Their step can run on a few parameters at a time, which moves each tensor once, where the
# whole-model ops of one step would stream all the state through the device again and again.
_STATE_COPIES: dict[str, Callable[[Group], int]] = {
    "ASGD": lambda _: 1,
    "Adadelta": lambda _: 2,
    "Adafactor": lambda _: 0,
    "Adagrad": lambda _: 1,
    "Adam": lambda group: 2 + bool(group["amsgrad"]),
    "Adamax": lambda _: 2,
    "Muon": lambda _: 1,
    "NAdam": lambda _: 2,
    "RAdam": lambda _: 2,
    "RMSprop": lambda group: 1 + bool(group["momentum"]) + bool(group["centered"]),
    "Rprop": lambda _: 2,
    "SGD": lambda group: int(bool(group["momentum"])),
    "SparseAdam": lambda _: 2,
}


def is_managed_step(step: Callable[..., Any]) -> bool:
    """Whether `step` is, or wraps, the step of a `ManagedStep`."""
    return hasattr(step, "_twinmem_step")


class ManagedStep:
    """Takes the place of one optimizer's `step`, until `remove`."""

    def __init__(
        self, core: _core.Runtime, optimizer: Optimizer, stepped: Callable[[ManagedStep], None]
    ) -> None:
        self.optimizer = optimizer
        self.wrapper: Optimizer | None = None
        self._core = core
        self._stepped = stepped
        replaced = vars(optimizer).get("step")
        self._whole_step: Callable[..., Any] = optimizer.step
        self._bare_step = internals.step_without_hooks(optimizer)
        # A scheduler's wrapper only notes the call. Any other must see the step whole.
        stock = self._bare_step.__module__.startswith("torch.optim.") and (
            replaced is None or internals.is_scheduler_wrapper(replaced)
        )
        self._state_copies = (
            _STATE_COPIES.get(self._bare_step.__qualname__.split(".")[0]) if stock else None
        )
        self._check_room()
        self._take_all()

        @functools.wraps(replaced or type(optimizer).step)
        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return self._step(*args, **kwargs)

        vars(step)["_twinmem_step"] = True
        self._hooks = []
        if internals.takes_hooks(optimizer):
            self._hooks = [
                optimizer.register_load_state_dict_pre_hook(self._load_to_host),
                optimizer.register_load_state_dict_post_hook(lambda _: self._take_all()),
            ]
        self._patch = patch_method(optimizer, "step", step)

    def flush(self) -> None:
        """A stock optimizer puts no update off."""

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._patch.undo()
        self._place_scalars()

    def _load_to_host(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """PyTorch would put all the state on the device. Managed tensors pass for being there."""
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if len(keys) != len(weights):
            return
        states = saved["state"] = dict(saved["state"])
        for key, weight in zip(keys, weights, strict=True):
            if key in states and self._core.holds(weight):
                states[key] = {
                    name: self._on_host(weight, name, value) for name, value in states[key].items()
                }

    def _on_host(self, weight: torch.Tensor, key: object, value: Any) -> Any:
        plain = type(value) is torch.Tensor and value.layout == torch.strided and value.is_cpu
        if not plain or value.dim() == 0 or key == "step" or self._core.holds(value):
            return value
        placed = value.detach().to(weight.dtype if weight.is_floating_point() else value.dtype)
        self._core.place_state(weight, str(key), placed)
        return placed

    def _copies(self, group: Group) -> int:
        return self._state_copies(group) if self._state_copies else 0

    def _check_room(self) -> None:
        extra_bytes, op_bytes, largest = 0, 0, None
        for group in self.optimizer.param_groups:
            at_once = 2 + (self._copies(group) if group.get("fused") else 0)
            for weight in (weight for weight in group["params"] if weight.requires_grad):
                extra_bytes += weight.nbytes * ((weight.grad is None) + self._copies(group))
                if weight.nbytes * at_once > op_bytes:
                    op_bytes, largest = weight.nbytes * at_once, weight
        if largest is not None:
            self._core.check_training(extra_bytes, op_bytes, largest)

    def _state(self, weight: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
        state = self.optimizer.state.get(weight, {})
        return [
            (str(key), value)
            for key, value in state.items()
            if torch.is_tensor(value) and value.dim() > 0
        ]

    def _take_state(self, weights: list[torch.Tensor], is_new: bool) -> None:
        for weight in weights:
            for key, value in self._state(weight):
                if value.is_meta:
                    raise InvalidArgumentError(
                        f"the optimizer made its {key} on the meta device, where it has no values. "
                        "Make the optimizer after manage(), and pass it to rt.manage_optimizer"
                    )
                self._core.take_state(weight, key, value, is_new)

    def _take_all(self) -> None:
        for group in self.optimizer.param_groups:
            self._core.take_weights(group["params"], [])
            self._take_state(group["params"], is_new=False)
        if self._core.warmup:
            self._place_scalars()

    def _place_scalars(self) -> None:
        """Scalars are not managed, but must be where PyTorch expects them beside their weight."""
        for group in self.optimizer.param_groups:
            counts_on_device = group.get("fused") or group.get("capturable")
            for weight in group["params"]:
                state = self.optimizer.state.get(weight, {})
                for key, value in state.items():
                    if (
                        torch.is_tensor(value)
                        and value.dim() == 0
                        and (
                            counts_on_device
                            or value.is_cuda
                            or (weight.dim() == 0 and key != "step")
                        )
                    ):
                        state[key] = value.to(weight.device)

    def _batches(self, group: Group) -> Iterator[list[torch.Tensor]]:
        batch: list[torch.Tensor] = []
        room = most = self._core.batch_bytes
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            needed = weight.nbytes * (2 + self._copies(group))
            if batch and needed > room:
                yield batch
                batch, room = [], most
            batch.append(weight)
            room -= needed
        if batch:
            yield batch

    def _step_batch(self, group: Group, batch: list[torch.Tensor]) -> None:
        tensors = [
            tensor
            for weight in batch
            for tensor in (weight, weight.grad, *(value for _, value in self._state(weight)))
            if tensor is not None
        ]
        call = self._core.enter_unit(tensors)
        try:
            self.optimizer.param_groups = [{**group, "params": batch}]
            self._bare_step(self.optimizer)
        finally:
            self._core.leave_unit(call, [], False)
        self._take_state(batch, is_new=True)

    def _step_in_batches(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None = None
    ) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        groups = optimizer.param_groups
        try:
            for group in groups:
                for batch in self._batches(group):
                    self._step_batch(group, batch)
        finally:
            optimizer.param_groups = groups
        return loss

    @torch.compiler.disable
    def _step(self, *args: Any, **kwargs: Any) -> Any:
        if self._core.closed:
            return self._whole_step(*args, **kwargs)
        self._take_all()
        with self._core.begin_step(self._state_copies is None):
            if self._state_copies is None:
                result = self._whole_step(*args, **kwargs)
                for group in self.optimizer.param_groups:
                    self._take_state(group["params"], is_new=True)
            else:
                result = internals.step_with_hooks(
                    self._step_in_batches, self.optimizer, *args, **kwargs
                )
        self._stepped(self)
        return result
