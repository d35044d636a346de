"""Shows an optimizer the flat shares of sharded weights."""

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
from twinmem._optim.deferred import DeferredOptimizer
from twinmem._torch.patches import Patch, patch_method

State = dict[torch.Tensor, dict[str, Any]]

#: The entry of a state dict that says whose shares it has.
_OWNER = "twinmem_shares"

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

    def _block(self, key: str) -> int:
        """The elements of a weight that one item of its state stands for."""
        own = isinstance(self.optimizer, DeferredOptimizer) and self.optimizer._state
        return own.elements_per_item(key) if own else 1

    def cut_state(self) -> Callable[[], None]:
        """Cuts state that was made for whole weights. The result undoes that."""
        old = []
        for weight, (begin, end), state, key in self._states():
            share = _cut(state[key], weight, begin, end, self._block(key))
            if share is not None:
                old.append((state, key, state[key]))
                # The runtime moves state to the device, but has no need to manage an empty share.
                state[key] = share if end > begin else share.to(weight.device)

        def undo() -> None:
            for state, key, value in old:
                state[key] = value

        return undo

    def whole_state(self) -> State:
        """The state with all ranks' shares joined. It is a collective."""
        whole = {weight: dict(state) for weight, state in self.optimizer.state.items()}
        for weight, (begin, end), state, key in self._states():
            if (block := self._block(key)) > 1:
                spread = state[key].repeat_interleave(block)[: end - begin]
                whole[weight][key] = (
                    self._sharded.assemble(weight, spread).view(-1)[::block].clone()
                )
            elif state[key].dim() == 1:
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
        self._wrap("state_dict", self._state_dict)
        self._wrap("load_state_dict", self._load_state_dict)
        if isinstance(self.optimizer, DeferredOptimizer):
            self._wrap("master_weight", self._master_weight)
        # A schedule-free optimizer moves the weights between two sequences, element by element.
        for name in ("train", "eval"):
            if callable(getattr(self.optimizer, name, None)):
                self._wrap(name, self._on_shares)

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

    def _master_weight(
        self, master_of: Callable[[torch.Tensor], torch.Tensor], weight: torch.Tensor
    ) -> torch.Tensor:
        with self._sharded.local_shares():
            whole = self._sharded.assemble(weight, master_of(weight))
        return whole.to(weight.device)

    def _owner(self) -> list[int]:
        return [self._sharded.rank, self._sharded.ranks, self._sharded.chunk_bytes]

    def _state_dict(self, state_dict: Callable[[], dict[str, Any]]) -> Any:
        return self._on_shares(state_dict) | {_OWNER: self._owner()}

    def _load_state_dict(self, load: Callable[..., None], state_dict: dict[str, Any]) -> None:
        """It is collective, so that no rank loads unless all can."""
        try:
            own = self._own_part(state_dict)
        except Exception as error:
            with contextlib.suppress(StateError):
                self._sharded.barrier(f"refusing optimizer state ({error})")
            raise
        try:
            self._sharded.barrier("loading optimizer state")
        except StateError as error:
            if "refusing optimizer state" not in str(error):
                raise
            raise InvalidArgumentError(f"no rank has loaded its state, since {error}") from None
        self._on_shares(load, own)

    def _own_part(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        if (owner := list(state_dict.get(_OWNER, self._owner()))) != self._owner():
            whose = "the shares of rank {} of {}, in chunks of {} bytes".format
            raise InvalidArgumentError(
                f"the optimizer state has {whose(*owner)}, but this rank needs "
                f"{whose(*self._owner())}. Save each rank's own, or use the runtime's save() and "
                "load()"
            )
        saved = [index for group in state_dict["param_groups"] for index in group["params"]]
        states = dict(state_dict["state"])
        for index, weight in zip(saved, self.weights(), strict=False):
            if index in states and (owned := self._sharded.share_range(weight)) is not None:
                states[index] = {
                    key: value
                    if key == "step"
                    else _share_of(value, weight, *owned, self._block(key))
                    for key, value in states[index].items()
                }
        return {key: value for key, value in state_dict.items() if key != _OWNER} | {
            "state": states
        }


def _items(begin: int, end: int, block: int) -> range:
    return range(begin // block, -(-end // block)) if end > begin else range(0)


def _cut(
    value: torch.Tensor, weight: torch.Tensor, begin: int, end: int, block: int
) -> torch.Tensor | None:
    """This rank's part of state for the whole weight. None if it is anything else."""
    own = _items(begin, end, block)
    whole_shape = weight.shape if block == 1 else (len(_items(0, weight.numel(), block)),)
    if value.shape != whole_shape or value.shape == (len(own),):
        return None
    return value.reshape(-1)[own.start : own.stop].clone()


def _share_of(value: object, weight: torch.Tensor, begin: int, end: int, block: int) -> object:
    """Saved state is of the whole weight, or is this rank's share already."""
    if not isinstance(value, torch.Tensor):
        return value
    if (share := _cut(value, weight, begin, end, block)) is not None:
        return share
    if value.shape in ((), (len(_items(begin, end, block)),)):
        return value
    raise InvalidArgumentError(
        f"optimizer state of shape {list(value.shape)} fits neither its weight, "
        f"{list(weight.shape)}, nor this rank's share of {end - begin} elements. To resume on "
        "other ranks, use the runtime's save() and load()"
    )
