"""Tells a call that a signal has put between any two lines from one that the program has placed."""

from __future__ import annotations

import functools
import inspect
import signal
import traceback


def _code_of(handler: object) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def in_signal_handler() -> bool:
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    return any(
        frame.f_code in handlers for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
