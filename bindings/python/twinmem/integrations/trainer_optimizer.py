"""Gives a Trainer twinmem's optimizer, and takes out of its loop what would hold that up."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from twinmem import _core, optim
from twinmem._checkpoint.parts import some_of
from twinmem._errors import InvalidArgumentError, StateError
from twinmem._optim.managed import unwrapped
from twinmem.integrations.trainer_base import Mixin, replaced

OPTIMIZERS: dict[str, type[optim.AdamW]] = {"adamw": optim.AdamW, "adamw8bit": optim.AdamW8bit}

#: The keys of a stock group that choose among PyTorch's implementations.
_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")


class TrainerOptimizer(Mixin):
    optimizer: Any
    #: A key of OPTIMIZERS, or None for the Trainer's own.
    _optimizer_name: ClassVar[str | None]
    _fast: optim.AdamW | None = None
    #: The Trainer's own AdamW, which holds the groups until FSDP2 has replaced the weights.
    _stand_in: Optimizer | None = None
    #: The `max_grad_norm` that `_fast` was built with, if it does the clipping.
    _clipped_at: float | None = None
    _filtering_losses = False
    _has_advised = False

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self._optimizer_name is not None:
            # A blocking copy of the next batch would wait for all the work of the last step.
            self.accelerator.dataloader_config.non_blocking = True

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        from transformers.training_args import OptimizerNames

        if self._optimizer_name is None:
            optimizer = super().create_optimizer(*args, **kwargs)
            _check_weights(self.optimizer, self.model)
            self._advise()
            return optimizer
        if self._is_fast() or self._stand_in is not None:
            return self.optimizer
        if self.optimizer is not None:
            raise self._conflict("the optimizer that was passed in optimizers=")
        name = OptimizerNames(self.args.optim)
        if not name.value.removeprefix("paged_").startswith("adamw"):
            raise self._conflict(f'optim="{name.value}"')
        # The Trainer and its subclasses know the groups. A stock AdamW has no state yet, and unlike
        # the other kinds of AdamW it needs no further package.
        with replaced(self.args, "optim", OptimizerNames.ADAMW_TORCH):
            super().create_optimizer(*args, **kwargs)
        stock: Any = self.optimizer
        self.optimizer = None
        if type(stock) is not torch.optim.AdamW:
            raise self._conflict(f"the {type(stock).__name__} that the Trainer builds")
        if getattr(self.lr_scheduler, "optimizer", None) is stock:
            raise self._conflict("an optimizer that create_optimizer has given to a scheduler")
        self.optimizer = self._stand_in = stock
        if not self._awaits_sharding():
            self.optimizer = self._for_final_weights(stock)
        return self.optimizer

    def _for_final_weights(self, optimizer: Optimizer) -> Optimizer:
        """Builds twinmem's optimizer in the place of its stand-in, once the weights are final."""
        if self._optimizer_name is None or optimizer is not self._stand_in:
            return optimizer
        self._stand_in = None
        self._fast = self._build_fast(optimizer, OPTIMIZERS[self._optimizer_name])
        return self._fast

    def _build_fast(self, stock: Optimizer, kind: type[optim.AdamW]) -> optim.AdamW:
        groups = [
            {key: value for key, value in group.items() if key not in _IMPLEMENTATION}
            for group in stock.param_groups
        ]
        settings = {key: stock.defaults[key] for key in ("lr", "betas", "eps", "weight_decay")}
        # A subclass that clips in a way of its own goes on doing so.
        clip = getattr(super(), "_clip_grad_norm", None)
        clips_as_usual = getattr(clip, "__module__", None) == "transformers.trainer"
        self._clipped_at = self.args.max_grad_norm if clips_as_usual else None
        if self._clipped_at is not None and self._clipped_at > 0:
            settings["max_grad_norm"] = self._clipped_at
        return kind(groups, seed=self.args.seed, **settings, **_options(self.args.optim_args))

    def _conflict(self, other: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f'optimizer="{self._optimizer_name}" replaces only the AdamW that the Trainer builds, '
            f"and not {other}. Leave out one of the two"
        )

    def _advise(self) -> None:
        optimizer = unwrapped(self.optimizer)
        if self._has_advised or type(optimizer) is not torch.optim.AdamW:
            return
        self._has_advised = True
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        size = _core.format_bytes(2 * sum(w.nbytes for w in weights if w.requires_grad))
        warnings.warn(
            f"the Trainer's own AdamW has {size} of state. At each step the GPU waits while the "
            "part that does not fit crosses the link, and clipping fetches the gradients again. "
            'With optimizer="adamw" (for twinmem run, --optimizer adamw) the updates run under the '
            'next forward and clipping moves nothing, and "adamw8bit" also moves less state',
            stacklevel=1,
        )

    def _is_fast(self) -> bool:
        return self.optimizer is not None and unwrapped(self.optimizer) is self._fast

    def _optimizer_clips(self) -> bool:
        return self._clipped_at is not None and self._is_fast()

    # The Trainer reads all gradients to clip them, or else to log their norm. twinmem's optimizers
    # take each gradient's norm as it arrives, and have the total once they have stepped.

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        return None if self._optimizer_clips() else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if not self._optimizer_clips():
            return super()._get_grad_norm(model, grad_norm=grad_norm)
        if self.args.max_grad_norm != self._clipped_at:
            raise StateError(
                f"max_grad_norm is now {self.args.max_grad_norm}, but the optimizer was built to "
                f"clip at {self._clipped_at}. Set it before the first call of train()"
            )
        return None

    def _maybe_log_save_evaluate(
        self, tr_loss: torch.Tensor, grad_norm: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._fast is not None and self._optimizer_clips():
            grad_norm = self._fast.last_grad_norm
        with self._filter_argument(True):
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)

    # To keep a loss that is not finite out of the log, the Trainer reads each one, and so waits
    # for every backward to end. `training_step` makes the same choice on the device.

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        filtering = self._is_fast() and self.args.logging_nan_inf_filter
        with replaced(self, "_filtering_losses", filtering), self._filter_argument(False):
            return super()._run_epoch(*args, **kwargs)

    def _filter_argument(self, value: bool) -> contextlib.AbstractContextManager[None]:
        if not self._filtering_losses:
            return contextlib.nullcontext()
        return replaced(self.args, "logging_nan_inf_filter", value)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().training_step(*args, **kwargs)
        if not self._filtering_losses:
            return loss
        steps = 1 + self.state.global_step - self._globalstep_last_logged
        return torch.where(loss.isfinite(), loss, self._tr_loss / steps)


def _options(optim_args: str | None) -> dict[str, Any]:
    """The options of twinmem's optimizers that `TrainingArguments` has no field for."""
    options: dict[str, Any] = {}
    for pair in filter(None, (optim_args or "").replace(" ", "").split(",")):
        key, _, value = pair.partition("=")
        if key == "accumulate_in_fp32" and value.lower() in ("true", "false"):
            options[key] = value.lower() == "true"
        elif key == "cpu_share" and value.replace(".", "", 1).isdecimal():
            options[key] = float(value)
        else:
            raise InvalidArgumentError(
                f"optim_args has {pair}, but twinmem's optimizers take only cpu_share=NUMBER and "
                "accumulate_in_fp32=true from there"
            )
    return options


def _check_weights(optimizer: Optimizer, model: nn.Module) -> None:
    """An optimizer that is built before the Trainer adds adapters does not have them."""
    held = {weight for group in optimizer.param_groups for weight in group["params"]}
    trainable = {weight: name for name, weight in model.named_parameters() if weight.requires_grad}
    missing = [name for weight, name in trainable.items() if weight not in held]
    # Optimizers that step in gradient hooks give the Trainer one that has no weight of the model.
    if not missing or held.isdisjoint(model.parameters()):
        return
    message = (
        f"the optimizer lacks {some_of(missing)}, so these would never train. If peft_config has "
        'added them, let the Trainer build the optimizer, and pass optimizer="adamw" to '
        "managed_trainer for the fast one"
    )
    if not any(weight.requires_grad for weight in held):
        raise InvalidArgumentError(message)
    warnings.warn(message, stacklevel=1)
