"""Gives a dry run the kernels that Liger puts into a language model, beside its loss."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from twinmem._tools.plan.dry_run import DryRun
from twinmem._tools.plan.fused_kernels import GatedProduct, RmsNorm, Rotation
from twinmem._torch.patches import Patch, patch_method

_ROTATE = "apply_rotary_pos_emb"


@contextlib.contextmanager
def liger_kernels(run: DryRun, model: nn.Module) -> Iterator[None]:
    """The model keeps its new norms and MLPs. The function that rotates is put back."""

    def norm(module: Any, hidden: Any) -> Any:
        return RmsNorm.apply(hidden, module.weight, run.touch)

    def mlp(module: Any, hidden: Any) -> Any:
        gated = GatedProduct.apply(module.gate_proj(hidden), module.up_proj(hidden), run.touch)
        return module.down_proj(gated)

    for module in model.modules():
        kind, children = type(module).__name__, dict(module.named_children()).keys()
        if kind.endswith("RMSNorm") and getattr(module, "weight", None) is not None:
            patch_method(module, "forward", norm)
        elif kind.endswith("MLP") and children >= {"gate_proj", "up_proj", "down_proj"}:
            patch_method(module, "forward", mlp)

    source = sys.modules[type(model).__module__]
    original: Any = getattr(source, _ROTATE, None)

    def rotate(query: Any, key: Any, *more: Any, **options: Any) -> Any:
        # Another thread may be running a real model, and some models rotate one tensor at a time.
        if not query.is_meta or query.dim() != key.dim():
            return original(query, key, *more, **options)
        return Rotation.apply(query, run.touch), Rotation.apply(key, run.touch)

    with contextlib.ExitStack() as stack:
        if original is not None:
            stack.callback(Patch(source, _ROTATE, rotate).remove)
        yield
