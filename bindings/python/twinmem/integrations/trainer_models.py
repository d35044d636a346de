"""Puts a Trainer's model, and its reference, reward and teacher models, under one runtime."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from twinmem import _core
from twinmem._errors import InvalidArgumentError
from twinmem._manage import manage
from twinmem._runtime.registry import runtime_of
from twinmem._runtime.runtime import Runtime
from twinmem.integrations.trainer_base import replaced
from twinmem.integrations.trainer_ranks import TrainerRanks

#: The options of each runtime that a Trainer has made.
_options_of: weakref.WeakKeyDictionary[Runtime, dict[str, Any]] = weakref.WeakKeyDictionary()


class TrainerModels(TrainerRanks):
    """Where the Trainer or Accelerate would move a model to the device, it is managed instead."""

    twinmem: Runtime | None = None
    _manage_options: ClassVar[dict[str, Any]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        #: The models beside the one that is trained, under their names in the runtime.
        self._other_models: dict[str, nn.Module] = {}
        #: The models that `from_pretrained` would have put on the device.
        self._held_back: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        #: The models of other runtimes, each of which gets one warning.
        self._elsewhere: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        with _loading_on_cpu(self._held_back.add):
            super().__init__(*args, **kwargs)
        self._check_parallelism()
        if not self._awaits_sharding():
            self._manage_all()

    def _manage_all(self) -> Runtime:
        runtime = self._manage_model(self.model)
        for _, model in self._models_in_attributes():
            if {weight.device for weight in model.parameters()} == {runtime.device}:
                self._manage_other(model)
        for model in list(self._held_back):
            self._manage_other(model)
        return runtime

    def _manage_sharded(self, optimizer: Optimizer | None) -> Optimizer | None:
        runtime = self._manage_all()
        if optimizer is not None:
            optimizer = self._for_final_weights(optimizer)
            runtime._keep_only(optimizer)
            runtime.manage_optimizer(optimizer)
        return optimizer

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        with _loading_on_cpu(lambda _: None):
            return super().call_model_init(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        prepare_model = self.accelerator.prepare_model

        def prepare_managed(
            model: nn.Module, device_placement: object = None, evaluation_mode: bool = False
        ) -> Any:
            self._move_model_to_device(model, self.args.device)
            # The mode only leaves out DistributedDataParallel, which under torchrun would keep a
            # copy of all gradients on the device, even for one process.
            alone = evaluation_mode or not self._replicates(model)
            return prepare_model(model, device_placement=False, evaluation_mode=alone)

        self.accelerator.prepare_model = prepare_managed

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        self._check_parallelism()
        is_trained = self.model is None or model is self.model
        if self.is_fsdp_enabled and (self.model is None or self._awaits_sharding()):
            if not is_trained:
                self._held_back.add(model)
        elif is_trained:
            self._manage_model(model)
        else:
            self._manage_other(model)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self._awaits_sharding():
            return super().create_optimizer(*args, **kwargs)
        runtime = self._manage_model(self.model)
        earlier = weakref.WeakSet(runtime._optimizers.steps)
        optimizer = super().create_optimizer(*args, **kwargs)
        # A subclass may have managed further optimizers of its own there.
        further = [step.optimizer for step in runtime._optimizers.steps if step not in earlier]
        runtime._keep_only(self.optimizer, *further)
        runtime.manage_optimizer(self.optimizer)
        return optimizer

    def _manage_model(self, model: nn.Module) -> Runtime:
        self._check_parallelism()
        runtime = runtime_of(model.parameters())
        if not isinstance(runtime, Runtime):
            _refuse_dispatched(model)
            if self.twinmem is not None:
                self.twinmem.close()
            device = self.args.device
            default: dict[str, Any] = {"device": "emulated" if device.type == "cpu" else device}
            options = default | self._manage_options
            if not isinstance(options["device"], _core.Device):
                options["device"] = _core.Device(options["device"])
            if options["device"].torch_device.type != device.type:
                raise InvalidArgumentError(
                    f"twinmem was given the device {options['device'].name}, but the Trainer runs "
                    f"on {device}"
                )
            node = self._share_of_node(model, options["device"])
            if node is not None and options.get("host_limit") is None:
                options["host_limit"] = node.host_limit
            runtime = manage(model, **options)
            _options_of[runtime] = _comparable(self._manage_options)
            if node is not None:
                node.keep_to_cores(runtime._until_closed)
            for name, other in self._other_models.items():
                runtime.manage_module(other, name=name)
        elif runtime is not self.twinmem:
            _warn_of_ignored(_comparable(self._manage_options), runtime)
        self.twinmem = runtime
        return runtime

    def _manage_other(self, model: nn.Module) -> None:
        runtime = self._manage_model(self.model)
        if runtime_of(model.parameters()) not in (None, runtime) and model not in self._elsewhere:
            self._elsewhere.add(model)
            warnings.warn(
                f"the {type(model).__name__} beside the trained model stays in another runtime, "
                "and under that one's limits. To have it under this Trainer's, close the other "
                "first, as with earlier_trainer.twinmem.close()",
                stacklevel=1,
            )
        if model is self.model or all(
            runtime._core.holds(each) or runtime_of([each]) for each in model.parameters()
        ):
            return
        _refuse_dispatched(model)
        names = (name for name, each in self._models_in_attributes() if each is model)
        name = next(names, "")
        if not name or name in self._other_models:
            name = f"{type(model).__name__}{len(self._other_models)}"
        runtime.manage_module(model, name=name)
        self._other_models[name] = model

    def _models_in_attributes(self) -> Iterator[tuple[str, nn.Module]]:
        """Such as `ref_model`, or `reward_funcs0` for the first in a list."""
        for name, value in list(vars(self).items()):
            if isinstance(value, nn.Module):
                yield name, value
            elif isinstance(value, (list, tuple, dict)) and name != "_other_models":
                for index, each in enumerate(value.values() if isinstance(value, dict) else value):
                    if isinstance(each, nn.Module):
                        yield f"{name}{index}", each


def _comparable(options: dict[str, Any]) -> dict[str, Any]:
    """The limits and the like. An object, such as a policy, could keep its runtime alive, so the
    name of its class stands for it."""
    plain = (str, int, float, os.PathLike)
    return {
        name: value if isinstance(value, plain) else type(value).__name__
        for name, value in options.items()
        if value is not None and name not in ("device", "optimizer")
    }


def _warn_of_ignored(options: dict[str, Any], runtime: Runtime) -> None:
    known = _options_of.get(runtime, {})
    ignored = [f"{name}={value!r}" for name, value in options.items() if known.get(name) != value]
    if ignored:
        warnings.warn(
            f"the model is managed already and keeps its runtime, so this Trainer ignores "
            f"{', '.join(ignored)}. For new options, close that runtime first, as with "
            "earlier_trainer.twinmem.close()",
            stacklevel=1,
        )


def _refuse_dispatched(model: nn.Module) -> None:
    places = set(map(str, (getattr(model, "hf_device_map", None) or {}).values()))
    if len(places) > 1 or "disk" in places:
        raise InvalidArgumentError(
            f"the {type(model).__name__} was loaded with a device_map that spreads it over "
            f'{" and ".join(sorted(places))}. Load it with device_map="cpu", and twinmem places it'
        )


@contextlib.contextmanager
def _loading_on_cpu(held_back: Callable[[nn.Module], None]) -> Iterator[None]:
    """Has `from_pretrained` load on the CPU. TRL would load a model that is named onto the GPU."""
    from transformers import PreTrainedModel

    load = vars(PreTrainedModel)["from_pretrained"].__func__

    @functools.wraps(load)
    def load_on_cpu(model_class: type, *args: Any, **kwargs: Any) -> Any:
        loaded = load(model_class, *args, **kwargs | {"device_map": "cpu"})
        model: nn.Module = loaded[0] if isinstance(loaded, tuple) else loaded
        # Kernels from the hub are then chosen for the device that the model is on when it trains.
        vars(model).pop("_kernels_device", None)
        asked = kwargs.get("device_map")
        if asked != "cpu" and (asked is not None or getattr(model, "is_quantized", False)):
            held_back(model)
        return loaded

    with replaced(PreTrainedModel, "from_pretrained", classmethod(load_on_cpu)):
        yield
