"""Adam and AdamW with fp32 precision, exact clipping, and updates that overlap the next forward."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

import torch
from torch.optim.optimizer import ParamsT

from twinmem import _core
from twinmem._errors import InvalidArgumentError
from twinmem._optim.deferred import DeferredOptimizer, Group, step_options

__all__ = ["Adam", "AdamW", "AdamW8bit"]


class Adam(DeferredOptimizer):
    """`torch.optim.Adam` with fp32 master weights and moments for bf16, fp16 and fp32 weights.

    It finds the runtime that manages its parameters, whichever was made first. There, `step` queues
    the updates and returns, and each weight's next use waits for its own update. A step whose
    gradients are not finite changes nothing but the loss scale.

    Args:
        max_grad_norm: Scales the gradients of a step so that their joint norm is at most this.
            `.grad` itself stays as it is.
        loss_scale: The factor of `scale_loss`: a number, or "dynamic", which starts at 65,536,
            halves at each skipped step and doubles after `loss_scale_growth_interval` others.
        moments_dtype: `torch.float32`, or `torch.bfloat16` with stochastic rounding from `seed`.
        accumulate_in_fp32: Makes each `.grad` fp32, so that backward calls add up in fp32.
        cpu_share: The share of the elements that the CPU updates, or "auto" to tune it while
            training. No result depends on it.
    """

    _decoupled = False
    _own_defaults: ClassVar[Group] = {}

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        *,
        max_grad_norm: float | None = None,
        loss_scale: float | Literal["dynamic"] = 1.0,
        loss_scale_growth_interval: int = 2000,
        moments_dtype: torch.dtype = torch.float32,
        accumulate_in_fp32: bool = False,
        cpu_share: float | Literal["auto"] = "auto",
        maximize: bool = False,
        seed: int = 0,
    ) -> None:
        options = step_options(
            max_grad_norm,
            loss_scale,
            loss_scale_growth_interval,
            accumulate_in_fp32,
            cpu_share,
            seed,
        )
        self._moments_dtype = moments_dtype
        if weight_decay is None:
            weight_decay = 0.01 if self._decoupled else 0.0
        # The keys of a stock group, so that either optimizer loads the other's state dict.
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "maximize": maximize,
            "decoupled_weight_decay": self._decoupled,
            "amsgrad": False,
            "foreach": None,
            "fused": None,
            "capturable": False,
            "differentiable": False,
            **self._own_defaults,
        }
        super().__init__(params, defaults, options)

    def _rule(self, group: Group) -> _core.UpdateRule:
        if group.get("amsgrad"):
            raise InvalidArgumentError("twinmem's Adam has no amsgrad. Use torch.optim.Adam for it")
        beta1, beta2 = group["betas"]
        return _core.adam_rule(
            float(group["lr"]),
            (float(beta1), float(beta2)),
            float(group["eps"]),
            float(group["weight_decay"]),
            bool(group["decoupled_weight_decay"]),
            bool(group["maximize"]),
            self._moments_dtype_of(group),
        )

    def _moments_dtype_of(self, group: Group) -> torch.dtype | None:
        """None stands for 8-bit state."""
        return self._moments_dtype

    def _loaded_group(self, group: Group) -> Group:
        return group | {"decoupled_weight_decay": True} if self._decoupled else group

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_moments_dtype": self._moments_dtype}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        pickled = dict(pickled)
        # The first release pickled all options as one tuple.
        if options := list(pickled.pop("_options", ())):
            pickled |= {"_moments_dtype": options.pop(3), "_step_options": options}
        super().__setstate__(pickled)


class AdamW(Adam):
    """`Adam` with decoupled weight decay, 0.01 by default, like `torch.optim.AdamW`."""

    _decoupled = True


class AdamW8bit(AdamW):
    """`AdamW` in 7 bytes for each bf16 parameter, in place of 14.

    Each moment takes a byte, with scales for each block of 128 elements, and the master is a byte
    longer than a 16-bit weight. All three are rounded stochastically, from `seed`. Weights of under
    4,096 elements keep the state of `AdamW`, and so does a group with `"fp32_state": True`.
    """

    _own_defaults: ClassVar[Group] = {"fp32_state": False}

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        *,
        max_grad_norm: float | None = None,
        loss_scale: float | Literal["dynamic"] = 1.0,
        loss_scale_growth_interval: int = 2000,
        accumulate_in_fp32: bool = False,
        cpu_share: float | Literal["auto"] = "auto",
        maximize: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            max_grad_norm=max_grad_norm,
            loss_scale=loss_scale,
            loss_scale_growth_interval=loss_scale_growth_interval,
            accumulate_in_fp32=accumulate_in_fp32,
            cpu_share=cpu_share,
            maximize=maximize,
            seed=seed,
        )

    def _moments_dtype_of(self, group: Group) -> torch.dtype | None:
        return torch.float32 if group.get("fp32_state") else None
