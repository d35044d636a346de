"""Adam and AdamW with fp32 precision, exact clipping, and updates that overlap the next forward."""

from __future__ import annotations

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from torch.optim.optimizer import Optimizer, ParamsT

from twinmem import _core
from twinmem._errors import InvalidArgumentError
from twinmem._optim.state import CORE_KEYS, AdamState, plain
from twinmem._runtime.runtime import runtime_of

__all__ = ["Adam", "AdamW"]

_State = defaultdict[torch.Tensor, Any]
_PROGRESS = ("loss_scale", "finite_steps", "skipped_steps")
_FORMAT_VERSION = 1


@dataclasses.dataclass(eq=False)
class _Attachment:
    """Ties an optimizer to one runtime."""

    optimizer: Adam
    stepped: Callable[[Any], None]
    wrapper: Optimizer | None = None

    def flush(self) -> None:
        self.optimizer.flush()

    def remove(self) -> None:
        self.optimizer._attachments.remove(self)
        self.optimizer._core.set_sum_over_ranks(None)


class Adam(Optimizer):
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
    # GradScaler then hands its scale over instead of dividing the gradients by it.
    _step_supports_amp_scaling = True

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
        for name, value, word in (
            ("loss_scale", loss_scale, "dynamic"),
            ("cpu_share", cpu_share, "auto"),
        ):
            if not isinstance(value, (int, float)) and value != word:
                raise InvalidArgumentError(f'{name} is a number or "{word}", not {value!r}')
        self._options = (
            max_grad_norm,
            65536.0 if loss_scale == "dynamic" else loss_scale,
            loss_scale_growth_interval if loss_scale == "dynamic" else 0,
            moments_dtype,
            accumulate_in_fp32,
            None if cpu_share == "auto" else cpu_share,
            seed % 2**32,
        )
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
        }
        super().__init__(params, defaults)
        self._start()

    def _start(self) -> None:
        self._core = _core.Adam(_describe(self.param_groups), *self._options)
        self._attachments: list[_Attachment] = []
        self._state = AdamState(self._core, self._weights)
        self._find_runtime()

    def _weights(self) -> list[torch.Tensor]:
        return [weight for group in self.param_groups for weight in group["params"]]

    def _find_runtime(self) -> None:
        weights = self._weights()
        runtime = runtime_of(weights[0]) if weights else None
        if runtime is not None:
            runtime.manage_optimizer(self)
            self._core.set_sum_over_ranks(getattr(runtime, "_sum_over_ranks", None))

    def _twinmem_attach(self, core: _core.Runtime, stepped: Callable[[Any], None]) -> _Attachment:
        self._core.attach(core)
        self._attachments.append(_Attachment(self, stepped))
        return self._attachments[-1]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if hasattr(self, "_core"):
            self._core.add(self.param_groups[-1]["params"])

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        wrapper = vars(self).get("step")
        self._find_runtime()
        if vars(self).get("step") is not wrapper:
            # A sharded runtime has just wrapped this method, to show it the weights' shares.
            self.step()
            return loss
        self._state.take_changes()
        self._core.step(_describe(self.param_groups), getattr(self, "grad_scale", None))
        for attachment in self._attachments:
            attachment.stepped(attachment)
        return loss

    def flush(self) -> None:
        """Launches all queued updates. It is for timing a run's end, and for raw reads."""
        self._state.take_changes()
        self._core.flush()

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """`loss` times the loss scale, to call `backward` on."""
        return self._core.scale_loss(loss)

    @property
    def last_grad_norm(self) -> torch.Tensor | None:
        """The last step's norm before clipping. Reading it waits for backward and for no update."""
        return self._core.last_grad_norm

    @property
    def loss_scale(self) -> float:
        return self._core.progress()[0]

    @property
    def skipped_steps(self) -> int:
        return self._core.progress()[2]

    @property
    def cpu_share(self) -> float:
        """The share of the elements that the CPU updates now."""
        return self._core.cpu_share

    def master_weight(self, weight: torch.Tensor) -> torch.Tensor:
        """A copy of `weight` with all the fp32 precision that the optimizer keeps for it."""
        extra = self._core.state(weight)[3]
        wide = weight.detach().to(torch.float32, copy=True)
        if extra is None:
            return wide
        if weight.dtype == torch.float16:
            extra = extra.clone()
            return torch.where(extra.half() == wide, extra, wide)
        joined = (wide.view(torch.int32) + extra).view(torch.float32)
        # As in the update: an unseen write can leave a negative remainder beside a zero.
        return torch.where(joined.signbit() == wide.signbit(), joined, wide)

    @property
    def state(self) -> _State:
        state: _State = self._state.get()
        return state

    @state.setter
    def state(self, state: _State) -> None:
        # The base class assigns an empty one before there is a core.
        if hasattr(self, "_state"):
            self._state.assign(state)

    def state_dict(self) -> dict[str, Any]:
        self._state.take_changes()
        saved = super().state_dict()
        if "state" in saved:
            saved["state"] = {key: plain(value) for key, value in saved["state"].items()}
        return saved | {"twinmem": self._twinmem_checkpoint_extra()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes a state dict of this class or of a stock Adam. Load the model's weights first."""
        saved = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            saved = hook(self, saved) or saved
        groups = saved["param_groups"]
        sizes = [[len(group["params"]) for group in side] for side in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise InvalidArgumentError(
                f"the state dict has groups of {sizes[0]} parameters, not {sizes[1]}"
            )
        merged = [
            own | copy.deepcopy(group) | {"params": own["params"]}
            for own, group in zip(self.param_groups, groups, strict=True)
        ]
        for group in merged if self._decoupled else ():
            group["decoupled_weight_decay"] = True
        _describe(merged)
        keys = [key for group in groups for key in group["params"]]
        weights = dict(zip(keys, self._weights(), strict=True))
        state = {key: own for key, own in saved["state"].items() if key not in weights}
        for key, weight in weights.items():
            own = saved["state"].get(key, {})
            state[weight] = {
                name: value.to(weight.device, copy=True)
                if torch.is_tensor(value) and name not in CORE_KEYS
                else value
                for name, value in own.items()
            }
            for name in ("exp_avg", "exp_avg_sq") if own.keys() & CORE_KEYS else ():
                if getattr(own.get(name), "shape", None) != weight.shape:
                    raise InvalidArgumentError(
                        f"the state dict has no {name} of the shape {list(weight.shape)} "
                        f"for parameter {key}"
                    )
        if "twinmem" in saved:
            self._twinmem_restore_extra(saved["twinmem"])
        self._state.replace(state)
        self.param_groups = merged
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _twinmem_prepare_state(self, weights: Iterable[torch.Tensor]) -> None:
        self._state.take_changes()
        for weight in weights:
            self._core.make_state(weight)

    def _twinmem_checkpoint_extra(self) -> dict[str, Any]:
        return {"version": _FORMAT_VERSION} | dict(
            zip(_PROGRESS, self._core.progress(), strict=True)
        )

    def _twinmem_restore_extra(self, extra: Mapping[str, Any]) -> None:
        if extra.get("version") != _FORMAT_VERSION:
            raise InvalidArgumentError(
                f"the optimizer state has the format version {extra.get('version')!r}, "
                f"but this twinmem reads version {_FORMAT_VERSION}. Upgrade twinmem"
            )
        scale, finite_steps, skipped_steps = (extra[key] for key in _PROGRESS)
        # A scale that stays is a setting, and the loop may rely on it being 1.
        is_dynamic = self._options[2] > 0
        self._core.load_progress(
            scale if is_dynamic else self._options[1], finite_steps, skipped_steps
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_options": self._options,
            "extra": self._twinmem_checkpoint_extra(),
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        super().__setstate__(
            {key: value for key, value in pickled.items() if key not in ("state", "extra")}
        )
        # Wrappers also call this on an optimizer that is in use, with some of the keys.
        if not hasattr(self, "_core"):
            self._start()
        if "extra" in pickled:
            self._twinmem_restore_extra(pickled["extra"])
        if "state" in pickled:
            self._state.replace(pickled["state"])


class AdamW(Adam):
    """`Adam` with decoupled weight decay, 0.01 by default, like `torch.optim.AdamW`."""

    _decoupled = True


def _describe(groups: list[dict[str, Any]]) -> list[Any]:
    if any(group.get("amsgrad") for group in groups):
        raise InvalidArgumentError("twinmem's Adam has no amsgrad. Use torch.optim.Adam for it")
    return [
        (
            group["params"],
            float(group["lr"]),
            tuple(map(float, group["betas"])),
            float(group["eps"]),
            float(group["weight_decay"]),
            bool(group["decoupled_weight_decay"]),
            bool(group["maximize"]),
        )
        for group in groups
    ]
