"""Traces and their replay."""

from twinmem import _core

__all__: list[str] = []


class TraceMethods:
    """The part of `Runtime` that deals with traces."""

    _core: _core.Runtime
