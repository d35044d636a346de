"""The trace of a runtime, and the report on it."""

from __future__ import annotations

from twinmem import _core
from twinmem._core import Trace
from twinmem._errors import StateError
from twinmem._placement import PolicyLike, policy_names
from twinmem._report.report import Report
from twinmem._traces import PathLike


class TraceMethods:
    """The part of `Runtime` that deals with traces."""

    _core: _core.Runtime

    @property
    def trace(self) -> Trace | None:
        """The trace that placement follows, or None in warm-up. It may wait for its times."""
        return self._core.trace

    def save_trace(self, path: PathLike) -> None:
        """Writes the trace as JSON, for `twinmem replay` or `load_trace`.

        A first iteration is unlike the others, so save it after the third.
        """
        self._core.save_trace(path)

    def load_trace(self, path: PathLike) -> None:
        """Lets a trace from an earlier run of this model stand in for the warm-up."""
        self._core.load_trace(path)

    def report(self, policy: PolicyLike | None = None) -> Report:
        """Names the bottleneck and one change worth making. Print it, or save it as a page.

        It replays the trace, and waits for the device to finish the last iteration.

        Args:
            policy: What to replay. By default a new policy of the name that the runtime's has, or
                "auto" if that name is not registered. Do not pass an object that is in use.
        """
        trace, name = self.trace, self._core.policy_name
        if trace is None:
            raise StateError("there is nothing to report yet: no iteration has ended")
        if policy is None:
            policy = name if name in policy_names() else "auto"
        return Report(trace, policy, {}, history=self._core.history)
