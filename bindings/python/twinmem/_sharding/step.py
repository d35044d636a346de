"""Shows an optimizer the flat shares of sharded weights."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from twinmem import _core
from twinmem._errors import InvalidArgumentError
from twinmem._optim.deferred import DeferredOptimizer
from twinmem._torch.patches import Patch, patch_method

State = dict[torch.Tensor, dict[str, Any]]

_ELEMENTWISE = frozenset(
    "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905
)


def check_elementwise(optimizer: Optimizer) -> None:
    """Refuses an optimizer that is not known to update each element on its own."""
    step = inspect.unwrap(type(optimizer).step)
    if step is inspect.unwrap(DeferredOptimizer.step):
        return
    stock = step.__module__.startswith("torch.optim.")
    name = type(optimizer).__name__
    if stock and step.__qualname__.split(".")[0] in _ELEMENTWISE:
        return
    if stock:
        raise InvalidArgumentError(
            f"{name} needs whole tensors, but each rank has only a flat share of each weight. "
            "Use an optimizer such as AdamW or SGD, or replicate the model instead of sharding it"
        )
    if not getattr(optimizer, "twinmem_elementwise", False):
        raise InvalidArgumentError(
            f"{name} may need whole tensors, but each rank has only a flat share of each weight. "
            "If it updates every element on its own, with no norms, rows or blocks, say so: "
            "optimizer.twinmem_elementwise = True"
        )


class ShardedStep:
    """Wraps the methods of one optimizer that look at its weights, until `remove`."""

    def __init__(self, sharded: _core.ShardedRuntime, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._sharded = sharded
        self._patches: list[Patch] = []
        self._removed = False

    def weights(self) -> Iterator[torch.Tensor]:
        for group in self.optimizer.param_groups:
            yield from group["params"]

    def check_weights(self) -> None:
        for weight in self.weights():
            if weight.numel() > 0 and self._sharded.share_range(weight) is None:
                raise InvalidArgumentError(
                    f"the optimizer has a parameter of shape {list(weight.shape)} that is not in "
                    "the sharded model, so the ranks would not agree on its gradient. Add it to "
                    "the model before manage()"
                )

    def _states(self) -> Iterator[tuple[torch.Tensor, tuple[int, int], dict[str, Any], str]]:
        for weight in self.weights():
            owned = self._sharded.share_range(weight)
            state = self.optimizer.state.get(weight, {})
            for key, value in state.items():
                if owned is not None and torch.is_tensor(value) and key != "step":
                    yield weight, owned, state, key

    def cut_state(self) -> Callable[[], None]:
        """Cuts state that was made for whole weights. The result undoes that."""
        old = []
        for weight, (begin, end), state, key in self._states():
            if state[key].shape == weight.shape and weight.shape != (end - begin,):
                old.append((state, key, state[key]))
                share = state[key].reshape(-1)[begin:end].clone()
                # The runtime moves state to the device, but has no need to manage an empty share.
                state[key] = share if end > begin else share.to(weight.device)

        def undo() -> None:
            for state, key, value in old:
                state[key] = value

        return undo

    def whole_state(self) -> State:
        """The state with all ranks' shares joined. It is a collective."""
        whole = {weight: dict(state) for weight, state in self.optimizer.state.items()}
        for weight, _, state, key in self._states():
            if state[key].dim() == 1:
                whole[weight][key] = self._sharded.assemble(weight, state[key])
        return whole

    def replace_state(self, whole: State) -> None:
        self.optimizer.state.clear()
        # The core copies into the tensors that it has, so those of the shares must go first.
        if isinstance(self.optimizer, DeferredOptimizer):
            self.optimizer.flush()
        for weight, state in whole.items():
            self.optimizer.state[weight] = {
                key: value.to(weight.device) if torch.is_tensor(value) and key != "step" else value
                for key, value in state.items()
            }

    def install(self) -> None:
        self._wrap("step", self._step)
        self._wrap("state_dict", self._on_shares)
        self._wrap("load_state_dict", self._load_state_dict)

    def _wrap(self, name: str, around: Callable[..., Any]) -> None:
        inner = getattr(self.optimizer, name)

        @functools.wraps(getattr(inner, "__func__", inner))
        def method(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return inner(*args, **kwargs) if self._removed else around(inner, *args, **kwargs)

        self._patches.append(patch_method(self.optimizer, name, method))

    def remove(self) -> None:
        self._removed = True
        while self._patches:
            self._patches.pop().remove()

    @torch.compiler.disable
    def _step(
        self, step: Callable[..., Any], closure: Callable[[], Any] | None = None, **options: Any
    ) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.check_weights()
        with self._sharded.begin_step():
            result = step(**options)
        return result if closure is None else loss

    def _on_shares(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._sharded.local_shares():
            return method(*args, **kwargs)

    def _load_state_dict(self, load: Callable[..., None], state_dict: dict[str, Any]) -> None:
        saved = [index for group in state_dict["param_groups"] for index in group["params"]]
        states = dict(state_dict["state"])
        for index, weight in zip(saved, self.weights(), strict=False):
            if index in states and (owned := self._sharded.share_range(weight)) is not None:
                states[index] = {
                    key: _share_of(value, weight, *owned) if key != "step" else value
                    for key, value in states[index].items()
                }
        self._on_shares(load, {**state_dict, "state": states})


def _share_of(value: object, weight: torch.Tensor, begin: int, end: int) -> object:
    """Saved state is of the whole weight, or is this rank's share already."""
    if not isinstance(value, torch.Tensor) or value.shape == (end - begin,):
        return value
    if value.shape == weight.shape:
        return value.reshape(-1)[begin:end].clone()
    if value.dim() == 0:
        return value
    raise InvalidArgumentError(
        f"optimizer state of shape {list(value.shape)} fits neither its weight, "
        f"{list(weight.shape)}, nor this rank's share of {end - begin} elements. To resume on "
        "other ranks, use the runtime's save() and load()"
    )
