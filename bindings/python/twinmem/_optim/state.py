"""Shows the state of twinmem's Adam, which the core owns, as the dicts of a stock optimizer.

An alias of a moment makes its update run inside `step`. So the dicts hold aliases only from their
first use after a step until the next step, which takes over whatever was assigned there.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from twinmem import _core

#: The keys that the core keeps. Any other is the user's, and stays in the dicts.
CORE_KEYS = frozenset(("step", "exp_avg", "exp_avg_sq", "remainder", "master"))

_Tensors = tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]
_DICT_METHODS = """__contains__ __delitem__ __eq__ __getitem__ __ior__ __iter__ __len__ __ne__
    __or__ __repr__ __reversed__ __ror__ __setitem__ clear get items keys pop popitem setdefault
    update values"""


class _Entry(dict[Any, Any]):
    """The state of one weight."""

    owner: weakref.ref[AdamState] | None = None

    def copy(self) -> dict[Any, Any]:
        return dict(self.items())

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        # The one kind of dict that `torch.load(weights_only=True)` can make by a call.
        return OrderedDict, (), None, None, iter(self.items())


class _Entries(defaultdict[Any, Any]):
    owner: weakref.ref[AdamState] | None = None

    def __missing__(self, key: object) -> dict[Any, Any]:
        owner = self.owner and self.owner()
        entry = self[key] = owner.entry(key) if owner and torch.is_tensor(key) else {}
        return entry

    def copy(self) -> Any:
        return defaultdict(dict, {key: plain(value) for key, value in self.items()})

    __copy__ = copy

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.copy().items())


def _showing_first(method: Callable[..., Any]) -> Callable[..., Any]:
    def shown(self: _Entry | _Entries, *args: Any, **kwargs: Any) -> Any:
        if owner := self.owner and self.owner():
            owner.show()
        return method(self, *args, **kwargs)

    return shown


for _kind in (_Entry, _Entries):
    for _name in _DICT_METHODS.split():
        setattr(_kind, _name, _showing_first(getattr(_kind, _name)))


def plain(value: Any) -> Any:
    """An ordinary dict in place of one that follows the optimizer."""
    return value.copy() if isinstance(value, _Entry) else value


class AdamState:
    def __init__(self, core: _core.Adam, weights: Callable[[], list[torch.Tensor]]) -> None:
        self._core = core
        self._weights = weakref.WeakMethod(weights)
        self._shown: dict[torch.Tensor, _Tensors] | None = None
        self._assigned: Any = None
        self._make_dicts()

    def _make_dicts(self) -> None:
        self._dicts = _Entries(dict)
        self._dicts.owner = weakref.ref(self)
        self._entries: dict[torch.Tensor, _Entry] = {}

    def get(self) -> Any:
        self.show()
        return self._dicts if self._assigned is None else self._assigned

    def assign(self, states: Mapping[Any, Any]) -> None:
        """`states` is the state until the next step. The former dicts keep what they have."""
        if states is self.get():
            return
        self._dicts.owner = None
        for entry in self._entries.values():
            entry.owner = None
        self._make_dicts()
        self._assigned = states

    def entry(self, weight: torch.Tensor) -> _Entry:
        """An empty dict for a weight that has none. It is the same from step to step."""
        entry = self._entries.get(weight)
        # One with content has been taken out of the state, and is the user's now.
        if entry is None or len(entry) > 0:
            entry = self._entries[weight] = _Entry()
            entry.owner = weakref.ref(self)
        return entry

    def _all_weights(self) -> list[torch.Tensor]:
        weights = self._weights()
        return weights() if weights else []

    def show(self) -> None:
        if self._shown is not None:
            return
        found = {weight: self._core.state(weight) for weight in self._all_weights()}
        self._shown = {}
        for weight, (step, exp_avg, exp_avg_sq, extra) in found.items():
            if exp_avg is None:
                continue
            self._shown[weight] = (exp_avg, exp_avg_sq, extra)
            count = torch.tensor(float(step), dtype=torch.float32, device="cpu")
            self._dicts[weight].update(step=count, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq)
            if extra is not None:
                self._dicts[weight][_extra_key(weight)] = extra

    def take_changes(self) -> None:
        if self._shown is not None:
            self._load(self.get(), shown_again=True)

    def replace(self, states: Mapping[Any, Any]) -> None:
        self._load(states, shown_again=False)

    def _load(self, states: Mapping[Any, Any], shown_again: bool) -> None:
        states = {key: plain(value) for key, value in states.items()}
        shown = self._shown or {}
        owners = {id(tensor): weight for weight, own in shown.items() for tensor in own}
        loads: list[tuple[Any, ...]] = []
        for weight in self._all_weights():
            state = states.get(weight, {})
            step = int(state.get("step", 0))
            given: list[Any] = [
                state.get(key) for key in ("exp_avg", "exp_avg_sq", _extra_key(weight))
            ]
            old = shown.get(weight, (None, None, None))
            # State from before a weight was resized is an error only once it is needed.
            unfit = old[0] is None or old[0].shape != weight.shape
            if shown_again and unfit and list(map(id, given)) == list(map(id, old)):
                continue
            # Whoever resizes a weight with its moments knows of no master.
            if old[2] is not None and old[2].shape != weight.shape and given[2] is old[2]:
                given[2] = None
            # The core copies into the tensors that it has, which may be given to another weight.
            for i, tensor in enumerate(given):
                if tensor is not None and owners.get(id(tensor), weight) is not weight:
                    given[i] = tensor.to("cpu", copy=True)
            loads.append((weight, step, *given))
        for load in loads:
            self._core.load_state(*load)
        self._hide(states)

    def _hide(self, states: Mapping[Any, Any]) -> None:
        self._shown, self._assigned = {}, None
        self._entries = {
            weight: entry
            for weight, entry in self._entries.items()
            if len(entry) == 0 or self._dicts.get(weight) is entry
        }
        for entry in self._entries.values():
            entry.clear()
        self._dicts.clear()
        for key, state in states.items():
            if not torch.is_tensor(key):
                self._dicts[key] = state
            elif own := {name: state[name] for name in state if name not in CORE_KEYS}:
                self._dicts[key].update(own)
        self._shown = None


def _extra_key(weight: torch.Tensor) -> str:
    return "remainder" if weight.dtype == torch.bfloat16 else "master"
