"""What the mixins of a managed Trainer share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from twinmem._torch.patches import Patch

if TYPE_CHECKING:
    from transformers import Trainer as Mixin
else:
    Mixin = object

__all__ = ["Mixin", "replaced"]


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives a class or an object another attribute for the length of a `with` block."""
    patch = Patch(owner, name, value)
    try:
        yield
    finally:
        patch.remove()
