"""What a policy is written with, and how one is named, loaded and checked."""

from __future__ import annotations

import abc
import dataclasses
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from twinmem import _core
from twinmem._core import (
    NEVER,
    Candidate,
    Candidates,
    EvictionRequest,
    Order,
    PlacementContext,
    PlacementLimits,
    ScenarioResult,
    policy_names,
)
from twinmem._errors import InvalidArgumentError, PolicyError

__all__ = [
    "NEVER",
    "Candidate",
    "Candidates",
    "EvictionRequest",
    "Order",
    "PlacementContext",
    "PlacementLimits",
    "PlacementPolicy",
    "Prefetch",
    "ScenarioResult",
    "check_policy",
    "policy_names",
    "register_policy",
]

Sequence.register(Candidates)


@dataclasses.dataclass(frozen=True)
class Prefetch:
    """Copies to start ahead of need. An id for which there is nothing to do is passed over."""

    fetch: Iterable[int] = ()
    """Tensors to bring in, most urgent first. They are taken while they fit the budget."""
    write_back: Iterable[int] = ()
    """Dirty tensors to copy to the host now, so that evicting them later is a drop."""


class PlacementPolicy(abc.ABC):
    """Decides what leaves the device. The manager checks each answer and does the moving.

    An adjustment calls `budget_bytes`, then `prefetch`, then `evict` if the model data would exceed
    the budget. `evict` is also called on its own when an allocation finds no memory. Calls never
    overlap, but may come from any thread. A policy object serves one manager at a time.
    """

    name: str = "custom"
    """For messages. By default, the name of the class."""
    places_activations: bool = False
    """Whether to see activations too. They are then among the candidates and in the trace, and
    count in the context's `model_bytes`, `held_bytes`, `demand_bytes` and `room_bytes`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" not in vars(cls):
            cls.name = cls.__name__

    @abc.abstractmethod
    def evict(self, request: EvictionRequest) -> Iterable[int]:
        """Ids of candidates, best first. They are taken until `request.needed_bytes` are free."""

    def budget_bytes(self, context: PlacementContext) -> float:
        """The model data to aim for now. Tensors in use stay even if they exceed it."""
        return context.room_bytes

    def prefetch(self, context: PlacementContext) -> Prefetch | Iterable[int] | None:
        """Copies to start now. Plain ids are tensors to fetch."""
        return None


class Compiled(PlacementPolicy):
    """A policy in native code. It runs without Python unless a subclass overrides a method."""

    def __init__(self, native: _core.NativePolicy) -> None:
        self._native = native

    def evict(self, request: EvictionRequest) -> Iterable[int]:
        return self._native.evict(request)

    def budget_bytes(self, context: PlacementContext) -> float:
        return self._native.budget_bytes(context)

    def prefetch(self, context: PlacementContext) -> Prefetch | Iterable[int] | None:
        return Prefetch(*self._native.prefetch(context))


PolicyLike: TypeAlias = str | os.PathLike[str] | PlacementPolicy


def register_policy(
    name: str, factory: Callable[[], PlacementPolicy], replace: bool = False
) -> None:
    """Lets `name` stand for a policy. `factory`, usually the class, makes one for each manager.

    A name that is taken is an error, unless `replace` is set and it is not a built-in's.
    """
    if not callable(factory):
        raise InvalidArgumentError(
            f"the factory of a policy must be its class or a function, not {factory!r}"
        )
    _core.register_policy(name, factory, replace)


def check_policy(policy: PolicyLike) -> list[ScenarioResult]:
    """Runs a policy through the situations that a manager can put it in. It needs no device.

    Raises PolicyError, which names the scenario, at the first answer that a manager would refuse.
    """
    return _core.check_policy(policy)


def to_native(policy: object) -> _core.NativePolicy:
    """The core's form of whatever a `policy` argument accepts."""
    if isinstance(policy, (str, os.PathLike)):
        text = os.fsdecode(policy)
        source = re.fullmatch(r"(.+\.py)(?::(\w+))?", text)
        if source:
            return to_native(_from_source(Path(source[1]).expanduser(), source[2]))
        if isinstance(policy, str):
            return _core.make_policy(os.fsencode(os.path.expanduser(text)))
        return _core.load_policy(Path(text).expanduser(), "")
    if not isinstance(policy, PlacementPolicy):
        raise InvalidArgumentError(
            f"policy must be a name, a path or an instance of PlacementPolicy, not {policy!r}"
        )

    def overrides(base: type, method: str) -> bool:
        return getattr(getattr(policy, method), "__func__", None) is not getattr(base, method)

    methods = ("evict", "budget_bytes", "prefetch")
    if isinstance(policy, Compiled) and not any(overrides(Compiled, each) for each in methods):
        return policy._native
    return _core.python_policy(
        policy,
        str(policy.name),
        overrides(PlacementPolicy, "budget_bytes"),
        overrides(PlacementPolicy, "prefetch"),
        bool(policy.places_activations),
    )


def _from_source(path: Path, class_name: str | None) -> PlacementPolicy:
    """Runs a Python file, and makes its policy of that name, or its only one."""
    spec = importlib.util.spec_from_file_location(f"twinmem_policy_{path.stem}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise PolicyError(f"cannot load the policy {path}: there is no such file")
    # Dataclasses look their module up by name.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        classes = {
            name: value
            for name, value in vars(module).items()
            if inspect.isclass(value)
            and issubclass(value, PlacementPolicy)
            and value.__module__ == spec.name
            and not inspect.isabstract(value)
        }
        chosen = [value for name, value in classes.items() if class_name in (name, None)]
        if len(chosen) == 1:
            return chosen[0]()
    except Exception as error:
        raise PolicyError(
            f"cannot load the policy {path}: {type(error).__name__}: {error}"
        ) from error
    if not classes:
        raise PolicyError(f"{path} defines no subclass of PlacementPolicy with an evict method")
    raise PolicyError(f"{path} defines {', '.join(classes)}. Name one, as in {path}:CLASS")
