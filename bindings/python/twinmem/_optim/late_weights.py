"""Lets the weights be loaded after the state of twinmem's optimizers.

A write to a bf16 weight clears the low bits of its master. That is wrong for the weights that were
saved with those bits. So from loading an optimizer until its next step, loading a module keeps
them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from twinmem import _core
from twinmem._torch import patches


@contextlib.contextmanager
def keeping_masters() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for core in just_loaded.users():
            stack.enter_context(core.keep_masters())
        yield


def _load_module(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with keeping_masters():
        return load(*args, **kwargs)


just_loaded: patches.SharedPatches[_core.DeferredUpdates] = patches.SharedPatches(
    lambda: [patches.around_loading_modules(_load_module)]
)
