"""The parameter tracer, which measures what each op of a model needs."""

from __future__ import annotations

import contextlib
import random
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from twinmem import _core
from twinmem._core import TracedOp, TrainingPhase
from twinmem._errors import InvalidArgumentError
from twinmem._torch.internals import buffer_table, tree_map

__all__ = ["OpHook", "ParameterTracer", "TracedOp", "TrainingPhase"]


class OpHook:
    """Is called around each traced op. Ops that a hook runs are not traced."""

    def pre_forward(self, op: TracedOp) -> None: ...

    def post_forward(self, op: TracedOp) -> None: ...

    def pre_backward(self, op: TracedOp) -> None: ...

    def post_backward(self, op: TracedOp) -> None: ...


class _PythonState:
    """What a forward can change where the core cannot see it."""

    def __init__(self, model: nn.Module) -> None:
        self._buffers = [(module, dict(buffer_table(module))) for module in model.modules()]
        numpy = sys.modules.get("numpy")
        self._generators = [(random.setstate, random.getstate())]
        if numpy is not None:
            self._generators.append((numpy.random.set_state, numpy.random.get_state()))

    def restore(self) -> None:
        for module, buffers in self._buffers:
            table = buffer_table(module)
            for added in set(table.keys()) - buffers.keys():
                del table[added]
            for name, buffer in buffers.items():
                table[name] = buffer
        for set_state, state in self._generators:
            set_state(state)


class ParameterTracer:
    """Measures what each op of `model` needs, although the model does not fit on the device.

    Only the running op's parameters are on the device, and each gradient is freed as it arrives.
    A run lasts from `forward` until `backward` ends, either raises, or the tracer is closed. Then
    the weights, gradients, buffers and random state are back bit for bit.

    Args:
        model: A model that no runtime manages.
        dtype: For floating parameters, buffers and inputs. By default each keeps its own.
        device: "cuda", "cuda:1", "emulated", or "auto" for CUDA if there is a GPU.
        hooks: Called around each op.
    """

    def __init__(
        self,
        model: nn.Module,
        dtype: torch.dtype | None = None,
        device: str | torch.device | _core.Device = "auto",
        hooks: Iterable[OpHook] = (),
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InvalidArgumentError(f"expected a torch.nn.Module, not {type(model).__name__}")
        if dtype is not None and not isinstance(dtype, torch.dtype):
            raise InvalidArgumentError(f"dtype must be a torch.dtype, not {dtype!r}")
        self._model = model
        self._core = _core.ParameterTracer(dtype, device)
        self._restore: weakref.finalize[[], ParameterTracer] | None = None
        for hook in hooks:
            self.add_hook(hook)

    def add_hook(self, hook: OpHook) -> None:
        if not isinstance(hook, OpHook):
            raise InvalidArgumentError(f"a hook must be an instance of OpHook, not {hook!r}")
        self._core.add_hook(hook)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the model with its inputs moved and cast. Starts a run unless one is open."""
        if not self._core.running:
            weights = list(self._model.named_parameters())
            buffers = list(self._model.named_buffers())
            for name, tensor in weights + buffers:
                if nn.parameter.is_lazy(tensor):
                    raise InvalidArgumentError(
                        f"{name} has no shape yet. Run the lazy module once first"
                    )
            self._core.set_model(weights, buffers)
            self._restore = weakref.finalize(self, _PythonState(self._model).restore)
        try:
            self._core.begin()
            return self._model(*tree_map(self._input, args), **tree_map(self._input, kwargs))
        except BaseException:
            self.close()
            raise

    __call__ = forward

    def _input(self, value: Any) -> Any:
        if isinstance(value, Mapping):  # One that PyTorch does not know, such as a tokenizer's.
            return {key: tree_map(self._input, item) for key, item in value.items()}
        return self._core.input(value) if isinstance(value, torch.Tensor) else value

    def backward(self, loss: torch.Tensor) -> None:
        """Runs backward in the backward phase, and ends the run."""
        try:
            if not isinstance(loss, torch.Tensor):
                raise InvalidArgumentError(f"the loss must be a tensor, not {type(loss).__name__}")
            self._core.backward(loss)
        finally:
            self.close()

    def close(self) -> None:
        """Ends the run, if one is open. The lists stay, and the tracer can run again."""
        self._core.close()
        if self._restore is not None:
            self._restore()

    def __enter__(self) -> ParameterTracer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def switch_phase(self, phase: TrainingPhase) -> Iterator[None]:
        """Sets the phase that ops are recorded with, until the end of the `with` block."""
        with self._core.switch_phase(phase):
            yield

    @property
    def phase(self) -> TrainingPhase:
        return self._core.phase

    @property
    def device(self) -> torch.device:
        """Where the model's outputs are, and so where a loss needs its targets."""
        return self._core.device.torch_device

    @property
    def ops(self) -> list[TracedOp]:
        """The ops of the latest run, in order."""
        return self._core.ops

    @property
    def model_data_list(self) -> list[int]:
        """For each op: its parameters, the pending gradients, and in backward its own gradients."""
        return self._core.model_data_list

    @property
    def non_model_data_list(self) -> list[int]:
        """For each op: the peak of device memory until the next op, less its model data."""
        return self._core.non_model_data_list

    @property
    def parameter_order(self) -> dict[str, torch.Tensor]:
        """The parameters that were used, by name, in order of first use."""
        return dict(self._core.parameter_order)
