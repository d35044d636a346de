"""Options that several commands share."""

from __future__ import annotations

import argparse

from twinmem import _core
from twinmem._errors import Error

POLICY_HELP = "a name, NAME:KEY=VALUE, a plug-in's path or FILE.py:CLASS"


def size(text: str) -> str:
    try:
        _core.size_bytes(text, "the value", None)
    except Error as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("the value: ")) from None
    return text


def rate(text: str) -> int:
    """Bytes a second."""
    parsed = _core.size_bytes(size(text.strip().removesuffix("/s")), "the value", None)
    if parsed is None or (text.strip().replace(".", "").isdecimal() and parsed < 1e6):
        raise argparse.ArgumentTypeError(f"a rate is written like 25GB/s, not {text!r}")
    return int(parsed)


def count(text: str) -> int:
    """Such as 8192, 8_192 or 8k, which is the same."""
    digits = text.strip().lower()
    try:
        number = int(digits.removesuffix("k")) * (1024 if digits.endswith("k") else 1)
    except ValueError:
        number = 0
    if number < 1:
        raise argparse.ArgumentTypeError(f"a count is written like 8192 or 8k, not {text!r}")
    return number
