"""Shows the state of twinmem's optimizers, which the core owns, as a stock optimizer's dicts.

An alias of a moment makes its update run inside `step`. So the dicts hold aliases only from their
first use after a step until the next step, which takes over whatever was assigned there.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

from twinmem import _core
from twinmem._optim.local_shards import LocalUpdates
from twinmem._torch.dtensors import is_dtensor, local_of
from twinmem._torch.internals import version_of

P = ParamSpec("P")
T = TypeVar("T")
_WALKS = ("__iter__", "__reversed__", "items", "keys", "values")
_DICT_METHODS = """__contains__ __delitem__ __eq__ __getitem__ __ior__ __iter__ __len__ __ne__
    __or__ __repr__ __reversed__ __ror__ __setitem__ clear get items keys pop popitem setdefault
    update values"""


class _Entry(dict[Any, Any]):
    """The state of one weight."""

    owner: weakref.ref[StateView] | None = None

    def copy(self) -> dict[Any, Any]:
        return dict(self.items())

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        # The one kind of dict that `torch.load(weights_only=True)` can make by a call.
        return OrderedDict, (), None, None, iter(self.items())


class _Entries(defaultdict[Any, Any]):
    owner: weakref.ref[StateView] | None = None

    def __missing__(self, key: object) -> dict[Any, Any]:
        owner = self.owner and self.owner()
        entry = self[key] = owner.entry(key) if owner and torch.is_tensor(key) else {}
        return entry

    def copy(self) -> Any:
        return defaultdict(dict, {key: plain(value) for key, value in self.items()})

    __copy__ = copy

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.copy().items())


def _showing_first(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def shown(self: _Entry | _Entries, *args: Any, **kwargs: Any) -> Any:
        owner = self.owner and self.owner()
        if not owner:
            return method(self, *args, **kwargs)
        with owner.lock:
            owner.show()
            if name in _WALKS:
                # The next step, on another thread, empties the dict itself.
                return getattr(dict(dict.items(self)), name)()
            return method(self, *args, **kwargs)

    return shown


for _kind in (_Entry, _Entries):
    for _name in _DICT_METHODS.split():
        setattr(_kind, _name, _showing_first(_name, getattr(_kind, _name)))


def _locked(
    method: Callable[Concatenate[StateView, P], T],
) -> Callable[Concatenate[StateView, P], T]:
    def locked(self: StateView, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self.lock:
            return method(self, *args, **kwargs)

    return locked


def plain(value: Any) -> Any:
    """An ordinary dict in place of one that follows the optimizer."""
    return value.copy() if isinstance(value, _Entry) else value


def _versions(tensor: torch.Tensor) -> tuple[int, int]:
    return (0, 0) if tensor.is_inference() else (version_of(tensor), version_of(local_of(tensor)))


class StateView:
    """The core keeps "step" and the parts of the rule. Any other key is the user's."""

    def __init__(
        self,
        core: _core.DeferredUpdates,
        updates: LocalUpdates,
        weights: Callable[[], list[torch.Tensor]],
    ) -> None:
        self._core, self._updates = core, updates
        #: Any thread may read the state while another steps.
        self.lock = threading.RLock()
        self._weights = weakref.WeakMethod(weights)
        self._parts: dict[str, _core.StatePart] = {}
        self._shown: dict[torch.Tensor, dict[str, torch.Tensor]] | None = None
        #: For each weight, the versions of its remainder when that was last known to be the core's.
        self._versions: dict[torch.Tensor, tuple[int, int]] = {}
        self._assigned: Any = None
        self._make_dicts()

    def _make_dicts(self) -> None:
        self._dicts = _Entries(dict)
        self._dicts.owner = weakref.ref(self)
        self._entries: dict[torch.Tensor, _Entry] = {}

    def learn(self, parts: Iterable[_core.StatePart]) -> None:
        self._parts |= {part.key: part for part in parts}

    def is_core_key(self, key: object) -> bool:
        return key == "step" or key in self._parts

    def elements_per_item(self, key: str) -> int:
        """More than 1 for a part with an item for each block of elements."""
        return self._parts[key].elements_per_item if key in self._parts else 1

    @_locked
    def get(self) -> Any:
        if self._shown:
            self._accept_loaded()
            self._core.reconcile()
        self.show()
        return self._dicts if self._assigned is None else self._assigned

    def _accept_loaded(self) -> None:
        """A remainder that was written in place belongs to the weight as that is now.

        `torch.distributed.checkpoint` loads so, and writes weights and state in any order.
        """
        for weight, own in (self._shown or {}).items():
            if "remainder" in own and _versions(own["remainder"]) != self._versions[weight]:
                self._versions[weight] = _versions(own["remainder"])
                self._updates.accept_weight(weight)

    @_locked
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

    @_locked
    def show(self) -> None:
        if self._shown is not None:
            return
        blocks = {key: part.elements_per_item for key, part in self._parts.items()}
        found = {weight: self._updates.state(weight, blocks) for weight in self._all_weights()}
        self._shown, self._versions = {}, {}
        for weight, (step, parts) in found.items():
            if parts:
                own = self._shown[weight] = dict(parts)
                if "remainder" in own:
                    self._versions[weight] = _versions(own["remainder"])
                count = torch.tensor(float(step), dtype=torch.float32, device="cpu")
                self._dicts[weight].update([("step", count), *parts])

    @_locked
    def user_state(self) -> dict[Any, Any]:
        """All that is not the core's. It makes no aliases."""
        self.take_changes()
        return {
            key: dict(dict.items(value)) if isinstance(value, _Entry) else value
            for key, value in dict.items(self._dicts)
        }

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """The core may change the state inside."""
        with self.lock:
            self.take_changes()
            try:
                yield
            finally:
                # A signal handler may have looked meanwhile, and what it saw is out of date.
                if self._shown is not None:
                    self.set_user_state(self._dicts.copy())

    @_locked
    def take_changes(self) -> None:
        if self._shown is not None:
            self._load(self._dicts if self._assigned is None else self._assigned, shown_again=True)

    @_locked
    def replace(self, states: Mapping[Any, Any]) -> None:
        self._load(states, shown_again=False)

    def _load(self, states: Mapping[Any, Any], shown_again: bool) -> None:
        self._accept_loaded()
        states = {key: plain(value) for key, value in states.items()}
        shown = self._shown or {}
        owners = {id(tensor): weight for weight, own in shown.items() for tensor in own.values()}
        loads = []
        for weight in self._all_weights():
            state, old = states.get(weight, {}), shown.get(weight, {})
            given = {key: state[key] for key in self._parts if state.get(key) is not None}
            kept = {key for key in old if given.get(key) is old[key]}
            resizable = () if is_dtensor(weight) else old
            unfit = {
                k for k in resizable if list(old[k].shape) != self._parts[k].shape(weight.shape)
            }
            # State from before a weight was resized is an error only once it is needed.
            if shown_again and (unfit or not old) and kept == old.keys() == given.keys():
                continue
            # Whoever resizes a weight with its moments knows of no master.
            for key in unfit & kept:
                if not self._parts[key].is_moment:
                    del given[key]
            # The core copies into the tensors that it has, which may be given to another weight.
            for key, tensor in given.items():
                if owners.get(id(tensor), weight) is not weight:
                    given[key] = tensor.to("cpu", copy=True)
            loads.append((weight, int(state.get("step", 0)), list(given.items())))
        for load in loads:
            self._updates.load_state(*load, not shown_again)
        self.set_user_state(states)

    @_locked
    def set_user_state(self, states: Mapping[Any, Any]) -> None:
        """Keeps the user's keys of `states`, and forgets what was shown of the core's."""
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
            elif own := {name: state[name] for name in state if not self.is_core_key(name)}:
                self._dicts[key].update(own)
        self._shown = None
