"""Runs the step of a stock optimizer under a runtime, and hands the core its state."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from twinmem import _core
from twinmem._errors import InvalidArgumentError, StateError
from twinmem._leaves import follow_leaves, is_wrapper, leaves, named_leaves, with_leaves
from twinmem._optim.retry import Attempt, Before
from twinmem._tensors import tensors_in
from twinmem._torch import internals
from twinmem._torch.dtensors import is_dtensor, is_partial, local_of
from twinmem._torch.patches import Undoable, patch_method

Group = dict[str, Any]

# How many tensors of a weight's size a stock update may make on its way.
_MOST_TEMPORARIES = 4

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
    # torchao's low-bit Adams. Their state is smaller than a weight.
    "_AdamBase": lambda _: 0,
}


def is_managed_step(step: Callable[..., Any]) -> bool:
    """Whether `step` is, or wraps, the step of a `ManagedStep`."""
    return hasattr(step, "_twinmem_step")


class ManagedStep:
    """Takes the place of one optimizer's `step`, until `remove`."""

    def __init__(
        self,
        core: _core.Runtime,
        optimizer: Optimizer,
        around: Callable[[ManagedStep], contextlib.AbstractContextManager[None]],
    ) -> None:
        self.optimizer = optimizer
        self.wrapper: Optimizer | None = None
        self._core = core
        self._around = around
        self._attempt: Attempt | None = None
        self._fitted_beside = -1
        self._stepped_once: set[torch.Tensor] = set()
        replaced = vars(optimizer).get("step")
        self._whole_step: Callable[..., Any] = optimizer.step
        self._bare_step = internals.step_without_hooks(optimizer)
        # A scheduler's wrapper only notes the call. Any other must see the step whole.
        self._calls_hooks = self._bare_step is not type(optimizer).step and (
            internals.takes_hooks(optimizer)
            and (replaced is None or internals.is_scheduler_wrapper(replaced))
        )
        home = self._bare_step.__module__
        stock = self._calls_hooks and home.startswith(("torch.optim.", "torchao.optim."))
        self._state_copies = (
            _STATE_COPIES.get(self._bare_step.__qualname__.split(".")[0]) if stock else None
        )
        self._check_room()
        self._take_all()

        @functools.wraps(replaced or type(optimizer).step)
        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return self._step(*args, **kwargs)

        vars(step)["_twinmem_step"] = True
        self._hooks: list[Undoable] = []
        if internals.takes_hooks(optimizer):
            self._hooks = [
                optimizer.register_load_state_dict_pre_hook(self._load_to_host),
                optimizer.register_load_state_dict_post_hook(lambda _: self._take_all()),
            ]
        if type(optimizer).load_state_dict is not Optimizer.load_state_dict:
            self._hooks.append(self._follow_own_loading())
        self._patch = patch_method(optimizer, "step", step)

    def flush(self) -> None:
        """A stock optimizer puts no update off."""

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._patch.remove()
        follow_leaves(tensors_in(self.optimizer.state))
        self._place_scalars()

    def _follow_own_loading(self) -> Undoable:
        """A class's own `load_state_dict` may call no hook, as that of bitsandbytes does not."""
        load = self.optimizer.load_state_dict
        # bitsandbytes can leave the state on the CPU, from where the core takes it.
        can_stay = "move_to_device" in inspect.signature(load).parameters

        @functools.wraps(type(self.optimizer).load_state_dict)
        def load_and_take(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if self._core.closed:
                return load(*args, **kwargs)
            if can_stay and len(args) < 2:
                kwargs.setdefault("move_to_device", False)
            result = load(*args, **kwargs)
            self._take_all()
            return result

        return patch_method(self.optimizer, "load_state_dict", load_and_take)

    def _load_to_host(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """PyTorch would put all the state on the device. Managed tensors pass for being there."""
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if len(keys) != len(weights):
            return
        states = saved["state"] = dict(saved["state"])
        for key, weight in zip(keys, weights, strict=True):
            if key in states and self._core.holds(leaves(weight)[0]):
                states[key] = {
                    name: self._on_host(weight, name, value) for name, value in states[key].items()
                }

    def _on_host(self, weight: torch.Tensor, key: object, value: Any) -> Any:
        if torch.is_tensor(value) and is_wrapper(value) and value.is_cpu:
            return with_leaves(value, lambda leaf: self._placed(weight, key, leaf, leaf.dtype))
        plain = type(value) is torch.Tensor and value.layout == torch.strided and value.is_cpu
        if not plain or value.dim() == 0 or key == "step":
            return value
        dtype = weight.dtype if weight.is_floating_point() else value.dtype
        return self._placed(weight, key, value, dtype)

    def _placed(
        self, weight: torch.Tensor, key: object, value: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        if self._core.holds(value):
            return value
        placed = value.detach().to(dtype)
        self._core.place_state(leaves(weight)[0], str(key), placed)
        return placed

    def _copies(self, group: Group) -> int:
        return self._state_copies(group) if self._state_copies else 0

    def _check_room(self) -> None:
        sizes, op_bytes, largest = [], 0, None
        weights, state_bytes = [], 0
        for group in self.optimizer.param_groups:
            at_once = 2 + (self._copies(group) if group.get("fused") else 0)
            for whole in (weight for weight in group["params"] if weight.requires_grad):
                weight = local_of(whole)
                sizes += [weight.nbytes] * ((whole.grad is None) + self._copies(group))
                weights.append(weight)
                state_bytes += weight.nbytes * self._copies(group)
                if weight.nbytes * at_once > op_bytes:
                    op_bytes, largest = weight.nbytes * at_once, weight
        if isinstance(self.optimizer, torch.optim.Adam):
            _core.advise_8bit_state(self._core, weights, state_bytes)
        if largest is not None:
            self._core.check_training(sizes, op_bytes, largest)

    def _state(self, weight: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
        """The leaves of its state, but for scalars."""
        return [
            leaf
            for key, value in self.optimizer.state.get(weight, {}).items()
            if torch.is_tensor(value) and value.dim() > 0
            for leaf in named_leaves(str(key), value)
        ]

    def _take_state(self, weights: list[torch.Tensor], is_new: bool) -> None:
        for weight in weights:
            for key, value in self._state(weight):
                if value.is_meta:
                    raise InvalidArgumentError(
                        f"the optimizer made its {key} on the meta device, where it has no values. "
                        "Make the optimizer after manage(), and pass it to rt.manage_optimizer"
                    )
                self._core.take_state(leaves(weight)[0], key, value, is_new)
            follow_leaves(filter(torch.is_tensor, self.optimizer.state.get(weight, {}).values()))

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

    def _batches(self, group: Group, done: set[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
        batch: list[torch.Tensor] = []
        room = most = self._core.batch_bytes
        for weight in (w for w in group["params"] if w.grad is not None and w not in done):
            needed = local_of(weight).nbytes * (2 + self._copies(group))
            if self._may_communicate(weight):
                needed = most + 1
            if batch and needed > room:
                yield batch
                batch, room = [], most
            batch.append(weight)
            room -= needed
        if batch:
            yield batch

    def _may_communicate(self, weight: torch.Tensor) -> bool:
        """Such a weight is stepped alone, so that no limit changes the order of collectives."""
        by_rows = type(self.optimizer).__name__ in ("Adafactor", "Muon")
        return is_dtensor(weight) and (by_rows or is_partial(weight.grad))

    def _late_kinds(self, group: Group) -> set[tuple[torch.device, torch.dtype]]:
        """SGD with `foreach` rounds otherwise if any weight of a kind has no momentum yet."""
        if not isinstance(self.optimizer, torch.optim.SGD) or not group["momentum"]:
            return set()
        kinds: dict[bool, set[tuple[torch.device, torch.dtype]]] = {False: set(), True: set()}
        for weight in (
            weight
            for weight in group["params"]
            if weight.grad is not None and not is_dtensor(weight)
        ):
            is_new = self.optimizer.state.get(weight, {}).get("momentum_buffer") is None
            kinds[is_new].add((weight.device, weight.dtype))
        return set() if group.get("fused") else kinds[False] & kinds[True]

    def _other_bytes(self) -> int:
        return self._core.device.allocated_bytes - self._core.model_bytes("device")

    def _may_run_out(self, group: Group, batch: list[torch.Tensor]) -> bool:
        """False if an earlier step fitted beside as much other data, or if there is ample room."""
        if self._other_bytes() <= self._fitted_beside and self._stepped_once.issuperset(batch):
            return False
        copies = 2 + self._copies(group) + _MOST_TEMPORARIES
        # A small tensor brings its whole pack along, which is about as large as a batch at most.
        packs = (2 + self._copies(group)) * self._core.batch_bytes
        return not self._core.has_room(
            copies * sum(local_of(weight).nbytes for weight in batch) + packs
        )

    def _step_batch(self, group: Group, batch: list[torch.Tensor], attempt: Attempt) -> None:
        before = Before(self.optimizer, batch, copy=self._may_run_out(group, batch))
        tensors = [
            tensor
            for weight in batch
            for tensor in (
                *leaves(weight),
                local_of(weight.grad),
                *(value for _, value in self._state(weight)),
            )
            if tensor is not None
        ]
        # A stand-in for the late weights makes each batch take the path that the whole group would.
        late = [torch.zeros(1, device=device, dtype=dtype) for device, dtype in attempt.late_kinds]
        for each in late:
            each.grad = torch.zeros_like(each)
        call = self._core.enter_unit(tensors, "")
        try:
            self.optimizer.param_groups = [{**group, "params": batch + late}]
            self._bare_step(self.optimizer)
            attempt.stepped.update(batch)
        except BaseException:
            attempt.torn = not before.restore()
            raise
        finally:
            self._core.leave_unit(call, [], False)
            for each in late:
                self.optimizer.state.pop(each, None)
        self._take_state(batch, is_new=True)

    def _earlier_attempt(self) -> Attempt | None:
        attempt, self._attempt = self._attempt, None
        if attempt is None or not attempt.can_go_on(self._core):
            return None
        if attempt.torn:
            raise StateError(
                f"the last step of {type(self.optimizer).__name__} failed after it had changed "
                "some weights or their state, and calling it again would change them twice. Go on "
                "with the next batch, or load the last checkpoint"
            )
        return attempt

    @contextlib.contextmanager
    def _trying(self, attempt: Attempt, adopt: bool) -> Iterator[None]:
        with self._core.begin_step(adopt):
            try:
                self._take_all()
                yield
            except BaseException:
                attempt.pause(self._core, self.optimizer)
                self._attempt = attempt
                raise

    def _step_in_batches(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None = None
    ) -> Any:
        attempt = self._earlier_attempt()
        if attempt is None:
            with torch.enable_grad():
                attempt = Attempt(None if closure is None else closure())
        groups = optimizer.param_groups
        with self._trying(attempt, adopt=False):
            other_bytes = self._other_bytes()
            try:
                for index, group in enumerate(groups):
                    if index > attempt.group:
                        attempt.group, attempt.late_kinds = index, self._late_kinds(group)
                    for batch in self._batches(group, attempt.stepped):
                        self._step_batch(group, batch, attempt)
            finally:
                optimizer.param_groups = groups
        self._fitted_beside = max(self._fitted_beside, other_bytes)
        self._stepped_once |= attempt.stepped
        return attempt.loss

    def _step_whole(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._earlier_attempt()
        attempt = Attempt()
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        with self._trying(attempt, adopt=True):
            before = Before(self.optimizer, weights, copy=False)
            try:
                result = step(*args, **kwargs)
                for group in self.optimizer.param_groups:
                    self._take_state(group["params"], is_new=True)
            except BaseException:
                # With a closure, the next call is a new step with new gradients.
                has_closure = any(map(callable, (*args, *kwargs.values())))
                attempt.torn = not has_closure and not before.restore()
                raise
        return result

    @torch.compiler.disable
    def _step(self, *args: Any, **kwargs: Any) -> Any:
        if self._core.closed:
            return self._whole_step(*args, **kwargs)
        with self._around(self):
            if not self._calls_hooks:
                return self._step_whole(self._whole_step, *args, **kwargs)
            # The user's hooks run outside the step proper, so that they may save.
            inner = self._step_in_batches if self._state_copies else self._step_inside_hooks
            return internals.step_with_hooks(inner, self.optimizer, *args, **kwargs)

    def _step_inside_hooks(self, *args: Any, **kwargs: Any) -> Any:
        return self._step_whole(self._bare_step, *args, **kwargs)
