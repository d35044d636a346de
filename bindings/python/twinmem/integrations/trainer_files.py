"""Saves and resumes a Trainer in its own files, with no second copy of the model data in RAM."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from twinmem._errors import InvalidArgumentError
from twinmem._leaves import leaves, with_leaves
from twinmem._optim.deferred import DeferredOptimizer
from twinmem._optim.managed import unwrapped
from twinmem._torch import dtensors, internals
from twinmem.integrations.trainer_base import Mixin, replaced

#: safetensors copies all tensors of a file to the CPU before it writes the first.
MOST_FILE_BYTES = 2 * 10**9


class TrainerFiles(Mixin):
    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        from transformers import PreTrainedModel
        from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if self._optimizer_name is None or not isinstance(model, PreTrainedModel):
            super()._save(output_dir, *args, **kwargs)
            return
        in_parts = functools.partial(model.save_pretrained, max_shard_size=MOST_FILE_BYTES)
        with replaced(model, "save_pretrained", in_parts):
            super()._save(output_dir, *args, **kwargs)
        # Loaders prefer a single file, even one that an earlier run has left beside the new parts.
        folder = Path(output_dir or self.args.output_dir)
        single, index = folder / SAFE_WEIGHTS_NAME, folder / SAFE_WEIGHTS_INDEX_NAME
        if single.exists() and index.exists() and single.stat().st_mtime < index.stat().st_mtime:
            single.unlink()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Maps the file, as safetensors does, so that each value goes straight to its place."""
        optimizer = unwrapped(self.optimizer)
        hook = None
        if not isinstance(optimizer, DeferredOptimizer) and internals.takes_hooks(optimizer):
            hook = optimizer.register_load_state_dict_pre_hook(_refuse_codes, prepend=True)
        try:
            with replaced(torch, "load", functools.partial(_load_on_cpu, torch.load)):
                super()._load_optimizer_and_scheduler(checkpoint)
        finally:
            if hook is not None:
                hook.remove()
        if not isinstance(optimizer, DeferredOptimizer):
            # What stays mapped, such as a step count, would be lost if the file were written again.
            for state in optimizer.state.values():
                if isinstance(state, dict):
                    state.update(internals.tree_map(self._unmapped, state))

    def _unmapped(self, value: object) -> object:
        if not torch.is_tensor(value) or dtensors.is_dtensor(value):
            return value
        if not any(map(self._may_be_mapped, leaves(value))):
            return value
        return with_leaves(value, lambda leaf: leaf.clone() if self._may_be_mapped(leaf) else leaf)

    def _may_be_mapped(self, leaf: torch.Tensor) -> bool:
        return leaf.is_cpu and not self.twinmem._core.holds(leaf)


def _load_on_cpu(load: Callable[..., Any], f: object, *args: Any, **kwargs: Any) -> Any:
    """On several ranks, the Trainer would load all of the optimizer's state onto the GPU."""
    from transformers.trainer import SCHEDULER_NAME

    if isinstance(kwargs.get("map_location"), torch.device):
        kwargs["map_location"] = "cpu"
    # A distributed checkpoint is read from streams, which cannot be mapped. A scheduler keeps the
    # tensors that it loads, such as torchao's learning rates.
    maps = isinstance(f, (str, Path)) and Path(f).name != SCHEDULER_NAME
    return load(f, *args, **{"mmap": maps} | kwargs)


def _refuse_codes(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    if any(isinstance(each, dict) and "exp_avg_codes" in each for each in saved["state"].values()):
        raise InvalidArgumentError(
            f"the checkpoint has 8-bit state, which the Trainer's own {type(optimizer).__name__} "
            'cannot read. Resume with optimizer="adamw8bit" or "adamw"'
        )
