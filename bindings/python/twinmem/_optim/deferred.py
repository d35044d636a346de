"""The base class of twinmem's own optimizers, whose updates the core puts off and places."""

from __future__ import annotations

import abc
import contextlib
import copy
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from twinmem import _core
from twinmem._errors import InvalidArgumentError
from twinmem._leaves import check_plain
from twinmem._optim.late_weights import just_loaded
from twinmem._optim.local_shards import LocalUpdates
from twinmem._optim.state import StateView, plain
from twinmem._runtime.registry import runtime_of
from twinmem._torch import dtensors, internals

Group = dict[str, Any]
_State = defaultdict[torch.Tensor, Any]
# torch.distributed.checkpoint keeps only "state" and "param_groups". So with a dynamic loss scale
# each group has this key, under which a state dict repeats its "twinmem" entry as JSON.
_SCALE_KEY = "twinmem_loss_scale"
#: Where bitsandbytes keeps a weight's moments, in its older and its newer state dicts.
_BITSANDBYTES_KEYS = frozenset(("state1", "__bnb_optimizer_quant_state__"))
_WEIGHT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class StepOptions(NamedTuple):
    """What holds for a whole step, whatever the rule. The core checks the ranges."""

    max_grad_norm: float | None
    loss_scale: float
    #: Zero for a scale that stays.
    loss_scale_growth_interval: int
    accumulate_in_fp32: bool
    #: None to tune it.
    cpu_share: float | None
    seed: int


def step_options(
    max_grad_norm: float | None,
    loss_scale: float | Literal["dynamic"],
    loss_scale_growth_interval: int,
    accumulate_in_fp32: bool,
    cpu_share: float | Literal["auto"],
    seed: int,
) -> StepOptions:
    """The options from the arguments of an optimizer's constructor."""
    for name, value, word in (
        ("loss_scale", loss_scale, "dynamic"),
        ("cpu_share", cpu_share, "auto"),
    ):
        if not isinstance(value, (int, float)) and value != word:
            raise InvalidArgumentError(f'{name} is a number or "{word}", not {value!r}')
    return StepOptions(
        max_grad_norm,
        65536.0 if loss_scale == "dynamic" else loss_scale,
        loss_scale_growth_interval if loss_scale == "dynamic" else 0,
        accumulate_in_fp32,
        None if cpu_share == "auto" else cpu_share,
        seed % 2**32,
    )


def restorable(group: Group) -> Group:
    """A saved group without what says how the optimizer that loads it is built."""
    return {key: value for key, value in group.items() if key not in ("params", "fp32_state")}


def _widened(weight: torch.Tensor, extra: torch.Tensor | None) -> torch.Tensor:
    """`weight` in fp32, with the precision that its master or its remainder adds."""
    wide = weight.detach().to(torch.float32, copy=True)
    if extra is None:
        return wide
    if extra.is_floating_point():
        extra = extra.clone()
        return torch.where(extra.half() == wide, extra, wide)
    if weight.dtype == torch.float16:
        # The remainder counts 256ths of the weight's last place.
        power = (wide.view(torch.int32) & 0x7F800000).view(torch.float32)
        return wide + extra * power.clamp(2**-14, 2**15) * 2**-18
    low_bits = extra.int() * (256 if extra.dtype == torch.int8 else 1)
    joined = (wide.view(torch.int32) + low_bits).view(torch.float32)
    # As in the update: an unseen write can leave a negative remainder beside a zero.
    return torch.where(joined.signbit() == wide.signbit(), joined, wide)


class DeferredOptimizer(internals.ScaleAwareOptimizer):
    """All of an optimizer but its rule, which a subclass gives in `_rule`."""

    def __init__(self, params: ParamsT, defaults: Group, options: StepOptions) -> None:
        self._step_options = options
        if options.loss_scale_growth_interval > 0:
            defaults = defaults | {_SCALE_KEY: None}
        super().__init__(params, defaults)
        self._start()

    @abc.abstractmethod
    def _rule(self, group: Group) -> _core.UpdateRule:
        """The rule with the settings that `group` has now. It raises for one that is not valid."""

    def _loaded_group(self, group: Group) -> Group:
        """What becomes of a group that was loaded from a state dict."""
        return group

    def _start(self) -> None:
        self._core = _core.DeferredUpdates(*self._step_options)
        self._attached: list[DeferredStep] = []
        self._updates = LocalUpdates(self._core, self._step_options.accumulate_in_fp32)
        self._state = StateView(self._core, self._updates, self._weights)
        self._take_in(self.param_groups)
        self._find_runtime()

    def _with_rules(self, groups: list[Group]) -> list[tuple[list[torch.Tensor], _core.UpdateRule]]:
        return [(group["params"], self._rule(group)) for group in groups]

    def _take_in(self, groups: list[Group]) -> None:
        with_rules = self._with_rules(groups)
        for weight in (w for group in groups for w in group["params"] if w.requires_grad):
            if dtensors.is_dtensor(weight):
                dtensors.see_ops_inside(weight)
            check_plain(
                "a weight",
                dtensors.local_of(weight),
                "which twinmem's optimizers cannot update. Use PyTorch's",
            )
        self._updates.add(with_rules)
        for _, rule in with_rules:
            for dtype in _WEIGHT_TYPES:
                self._state.learn(itertools.chain(*rule.forms(dtype)))

    def _weights(self) -> list[torch.Tensor]:
        """All weights. The core learns of any that were put straight into `param_groups`."""
        weights = [weight for group in self.param_groups for weight in group["params"]]
        if not all(map(self._updates.has, weights)):
            self._take_in(self.param_groups)
        return weights

    def _find_runtime(self) -> None:
        weights = [weight for group in self.param_groups for weight in group["params"]]
        runtime = runtime_of(weights[:1] if self._attached else weights)
        if runtime is not None:
            runtime.manage_optimizer(self)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if hasattr(self, "_core"):
            try:
                self._take_in(self.param_groups[-1:])
            except InvalidArgumentError:
                self.param_groups.pop()
                raise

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
        with contextlib.ExitStack() as stack:
            for attached in self._attached:
                stack.enter_context(attached.stepping())
            with self._state.stepping():
                self._updates.step(self._with_rules(self.param_groups), self._scale_of_gradients())
        just_loaded.leave(self._core)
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
        return float(self._progress()["loss_scale"])

    @property
    def skipped_steps(self) -> int:
        return int(self._progress()["skipped_steps"])

    @property
    def cpu_share(self) -> float:
        """The share of the elements that the CPU updates now."""
        return self._core.cpu_share

    def master_weight(self, weight: torch.Tensor) -> torch.Tensor:
        """A copy of `weight` with all the fp32 precision that the optimizer keeps for it."""
        parts = dict(self._updates.local_state(weight)[1])
        wide = _widened(dtensors.local_of(weight), parts.get("master", parts.get("remainder")))
        sharded = dtensors.is_dtensor(weight)
        return dtensors.cut_like(weight, wide, tuple(weight.shape)) if sharded else wide

    @property
    def state(self) -> _State:
        state: _State = self._state.get()
        return state

    @state.setter
    def state(self, state: _State) -> None:
        # The base class assigns an empty one before there is a core.
        if hasattr(self, "_state"):
            self._state.assign(state)

    def _progress(self) -> dict[str, Any]:
        """The format's version, the loss scale and its counts."""
        return dict(json.loads(self._core.progress_json()))

    def _load_progress(self, progress: Mapping[str, Any]) -> None:
        # `default` takes numbers that a launcher has turned into tensors.
        self._core.load_progress_json(json.dumps(dict(progress), default=float))

    def state_dict(self) -> dict[str, Any]:
        with self._state.lock:
            self._state.take_changes()
            saved = super().state_dict()
            if "state" in saved:
                saved["state"] = {key: plain(value) for key, value in saved["state"].items()}
            progress = self._progress()
        for group in saved.get("param_groups", ()):
            if _SCALE_KEY in group:
                group[_SCALE_KEY] = json.dumps(progress)
        return saved | {"twinmem": progress}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes a state dict of any Adam of twinmem's or PyTorch's, before or after the weights."""
        saved = dict(state_dict)
        for hook in internals.load_pre_hooks(self):
            saved = hook(self, saved) or saved
        groups = saved["param_groups"]
        sizes = [[len(group["params"]) for group in side] for side in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise InvalidArgumentError(
                f"the state dict has groups of {sizes[0]} parameters, not {sizes[1]}"
            )
        merged = [
            self._loaded_group(own | copy.deepcopy(restorable(group)))
            for own, group in zip(self.param_groups, groups, strict=True)
        ]
        self._take_in(self.param_groups)
        state = dict(saved["state"])
        for group, (weights, rule) in zip(groups, self._with_rules(merged), strict=True):
            for key, weight in zip(group["params"], weights, strict=True):
                state.pop(key, None)
                state[weight] = self._checked_state(saved["state"].get(key, {}), key, weight, rule)
        repeated = [group.pop(_SCALE_KEY, None) for group in merged]
        if "twinmem" in saved:
            self._load_progress(saved["twinmem"])
        elif any(repeated):
            self._core.load_progress_json(next(filter(None, repeated)))
        for group in merged if _SCALE_KEY in self.defaults else ():
            group[_SCALE_KEY] = None
        self._state.replace(state)
        just_loaded.join(self._core)
        self.param_groups = merged
        for post_hook in internals.load_post_hooks(self):
            post_hook(self)

    def _checked_state(
        self, saved: Mapping[str, Any], key: object, weight: torch.Tensor, rule: _core.UpdateRule
    ) -> dict[str, Any]:
        """One weight's saved state, with the user's own tensors copied to where the weight is."""
        if not _BITSANDBYTES_KEYS.isdisjoint(saved):
            raise InvalidArgumentError(
                "the state dict is from an optimizer of bitsandbytes, which twinmem's optimizers "
                "cannot read. Load it into the optimizer that made it. For a managed Trainer, "
                "leave optimizer= out"
            )
        own = [(name, value) for name, value in saved.items() if self._state.is_core_key(name)]
        forms = [[part for part in form if part.is_moment] for form in rule.forms(weight.dtype)]
        moments = next((form for form in forms if form[0].key in saved), forms[0])
        for part in moments if own else ():
            shape, found = part.shape(weight.shape), getattr(saved.get(part.key), "shape", None)
            if found is None or (part.elements_per_item == 1 and found != tuple(shape)):
                raise InvalidArgumentError(
                    f"the state dict has no {part.key} of the shape {shape} for parameter {key}"
                )
        self._updates.check_state(weight, [pair for pair in own if torch.is_tensor(pair[1])])
        return {
            name: value.to(weight.device, copy=True)
            if torch.is_tensor(value) and not self._state.is_core_key(name)
            else value
            for name, value in saved.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        own = {"_step_options": tuple(self._step_options), "extra": self._progress()}
        return super().__getstate__() | own

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        super().__setstate__(
            {key: value for key, value in pickled.items() if key not in ("state", "extra")}
        )
        self._step_options = StepOptions(*self._step_options)
        # Wrappers also call this on an optimizer that is in use, with some of the keys.
        if not hasattr(self, "_core"):
            self._start()
        if "extra" in pickled:
            self._load_progress(pickled["extra"])
        if "state" in pickled:
            self._state.replace(pickled["state"])


class DeferredStep:
    """Ties one of twinmem's optimizers to one runtime, until `remove`."""

    def __init__(
        self,
        core: _core.Runtime,
        optimizer: DeferredOptimizer,
        around: Callable[[DeferredStep], contextlib.AbstractContextManager[None]],
    ) -> None:
        self.optimizer = optimizer
        self.wrapper: Optimizer | None = None
        self._core = core
        self._around = around
        optimizer._core.attach(core)
        # The state may have moved into the runtime, away from the tensors that were shown.
        optimizer._state.take_changes()
        optimizer._attached.append(self)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        with self._core.guard_step(), self._around(self):
            yield

    def flush(self) -> None:
        self.optimizer.flush()

    def remove(self) -> None:
        self.optimizer._attached.remove(self)
