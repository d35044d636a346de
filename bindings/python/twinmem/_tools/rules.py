"""The update rules that `plan` predicts and `doctor` measures."""

from __future__ import annotations

from typing import Literal

import torch

from twinmem import _core
from twinmem._errors import InvalidArgumentError

OptimizerName = Literal["adamw", "adamw8bit"]
_MOMENTS_DTYPES = {"adamw": torch.float32, "adamw8bit": None}
OPTIMIZER_NAMES = tuple(_MOMENTS_DTYPES)


def rule_of(optimizer: str) -> _core.UpdateRule:
    """Only the form of the state bears on its memory and its speed."""
    if optimizer not in OPTIMIZER_NAMES:
        raise InvalidArgumentError(
            f"optimizer is {' or '.join(OPTIMIZER_NAMES)}, not {optimizer!r}"
        )
    return _core.adam_rule(1e-3, (0.9, 0.999), 1e-8, 0.01, True, False, _MOMENTS_DTYPES[optimizer])
