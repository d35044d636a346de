"""The update rule that `plan` predicts and `doctor` measures."""

import torch

from twinmem import _core


def default_rule() -> _core.UpdateRule:
    """That of `twinmem.optim.AdamW`. Only the moments' type bears on its memory and its speed."""
    return _core.adam_rule(1e-3, (0.9, 0.999), 1e-8, 0.01, True, False, torch.float32)
