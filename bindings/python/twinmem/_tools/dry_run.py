"""Runs a model's forward and backward on the meta device, to see its uses, memory and work.

Nothing is computed or allocated. An op is taken to last as long as its arithmetic, its traffic to
the GPU's memory or its launch, whichever is longest.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from twinmem._tensors import tensors_in
from twinmem._torch.internals import TorchDispatchMode, storage_key

_aten = torch.ops.aten
_LAUNCH_SECONDS = 8e-6
# Fused attention reaches about this share of a matrix product's rate.
_ATTENTION_SHARE = 0.55
# A kernel that broadcasts, converts or strides reaches about this share of the memory's rate.
_UNALIGNED_SHARE = 0.55
_NO_KERNEL = (
    _aten.empty,
    _aten.empty_like,
    _aten.empty_strided,
    _aten.new_empty,
    _aten._unsafe_view,
)
# These read only as much of their first argument as they give back.
_LOOKUPS = (_aten.embedding, _aten.index, _aten.index_select, _aten.gather)


@dataclasses.dataclass(frozen=True)
class Gpu:
    flops_per_second: float
    memory_bytes_per_second: float


@dataclasses.dataclass
class Stretch:
    """The compute from a unit's first op, or from a gradient's arrival, to the next such event."""

    unit: list[str]
    gradient: str | None = None
    seconds: float = 0
    start_bytes: int = 0
    peak_bytes: int = 0


def _distinct_bytes(tensor: torch.Tensor) -> int:
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def _signature(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple(map(_signature, value))
    return type(value), value


def _units(model: nn.Module) -> Iterator[list[str]]:
    """The weights that a runtime pins together: a repeated block's, or one other module's."""
    containers = (nn.ModuleList, nn.Sequential)
    units: dict[str, list[str]] = {}
    for name, _ in model.named_parameters():
        path, module = name.split(".")[:-1], model
        for depth, part in enumerate(path):
            repeated, module = isinstance(module, containers), module.get_submodule(part)
            if repeated and not isinstance(module, containers):
                path = path[: depth + 1]
                break
        units.setdefault(".".join(path), []).append(name)
    return iter(units.values())


class DryRun(TorchDispatchMode):
    """While it is entered, what `model` does is appended to `stretches`."""

    def __init__(self, model: nn.Module, gpu: Gpu) -> None:
        super().__init__()
        self.stretches = [Stretch([])]
        self._gpu = gpu
        self._unit: list[str] = []
        weights = dict(model.named_parameters())
        self._unit_of = {
            storage_key(weights[name]): unit for unit in _units(model) for name in unit
        }
        self._model_data = {*self._unit_of, *map(storage_key, model.buffers())}
        self._live: dict[int, weakref.finalize[Any, Any]] = {}
        self._live_bytes = 0
        self._known: dict[object, tuple[Any, Any, torch.dtype, float]] = {}
        for name, weight in weights.items():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(self._arrival_of(name))

    def attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        bias: torch.Tensor | None,
        causal: bool,
    ) -> torch.Tensor:
        """Stands in for a fused kernel. Inputs are [batch, heads, length, width]."""
        pairs = query.shape[:3].numel() * key.shape[2] * (0.5 if causal else 1)
        flops = 2 * pairs * (query.shape[3] + value.shape[3])
        seconds = flops / (_ATTENTION_SHARE * self._gpu.flops_per_second)
        output: torch.Tensor = _Attention.apply(query, key, value, bias, self.stretches, seconds)
        return output

    def _begin(self, unit: list[str], gradient: str | None = None) -> None:
        self.stretches.append(Stretch(unit, gradient, 0, self._live_bytes, self._live_bytes))

    def _arrival_of(self, name: str) -> Callable[[torch.Tensor], None]:
        def arrived(weight: torch.Tensor) -> None:
            # From here on the gradient is model data.
            if weight.grad is not None and storage_key(weight.grad) in self._live:
                self._live[storage_key(weight.grad)]()
            weight.grad = None
            self._begin([], name)

        return arrived

    def _forget(self, key: int, size: int) -> None:
        del self._live[key]
        self._live_bytes -= size

    def _count(self, tensor: torch.Tensor) -> None:
        storage, key = tensor.untyped_storage(), storage_key(tensor)
        if tensor.is_meta and key not in self._live and key not in self._model_data:
            self._live[key] = weakref.finalize(storage, self._forget, key, storage.nbytes())
            self._live_bytes += storage.nbytes()

    def _seconds(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> float:
        # It imports Triton, which `import twinmem` should not wait for.
        from torch.utils.flop_counter import flop_registry

        op, inputs, outputs = func.overloadpacket, list(tensors_in(args)), list(tensors_in(result))
        if op in _NO_KERNEL:
            return 0
        flops = flop_registry[op](*args, **kwargs, out_val=result) if op in flop_registry else 0
        if op.__name__ == "_grouped_mm":
            flops = 2 * inputs[0].numel() * inputs[1].shape[-1]
        touched = (outputs if op in _LOOKUPS else inputs) + outputs
        rate = self._gpu.memory_bytes_per_second
        if torch.Tag.pointwise in func.tags or op in (_aten._to_copy, _aten.cat):
            layouts = {(each.shape, each.stride(), each.dtype) for each in touched if each.dim()}
            rate *= _UNALIGNED_SHARE if len(layouts) > 1 else 1
        traffic = sum(map(_distinct_bytes, touched))
        return float(max(flops / self._gpu.flops_per_second, traffic / rate, _LAUNCH_SECONDS))

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, float]:
        """Meta kernels are slow, and a model repeats itself, so each call's outcome is kept."""
        call = (func, _signature(args), _signature(list(kwargs.items())))
        if call in self._known:
            shape, stride, dtype, seconds = self._known[call]
            return torch.empty_strided(shape, stride, dtype=dtype, device="meta"), seconds
        result = func(*args, **kwargs)
        seconds = self._seconds(func, args, kwargs, result)
        if (
            isinstance(result, torch.Tensor)
            and result.is_meta
            and storage_key(result) not in map(storage_key, tensors_in([args, kwargs]))
        ):
            self._known[call] = result.shape, result.stride(), result.dtype, seconds
        return result, seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **(kwargs or {}))
        if func is _aten._local_scalar_dense.default and args[0].is_meta:
            # A branch on a value takes the side of zero.
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        for tensor in tensors_in(args):
            unit = self._unit_of.get(storage_key(tensor), self._unit)
            if unit is not self._unit:
                self._unit = unit
                self._begin(unit)
        result, seconds = self._run(func, args, kwargs or {})
        for tensor in tensors_in(result):
            self._count(tensor)
        stretch = self.stretches[-1]
        stretch.seconds += seconds
        stretch.peak_bytes = max(stretch.peak_bytes, self._live_bytes)
        return result


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        query: Any,
        key: Any,
        value: Any,
        bias: Any,
        stretches: list[Stretch],
        seconds: float,
    ) -> Any:
        batch, heads, length, _ = query.shape
        output = query.new_empty(batch, length, heads, value.shape[3])
        sums = query.new_empty(batch, heads, length, dtype=torch.float32)
        context.save_for_backward(query, key, value, bias, output, sums)
        context.cost = stretches, seconds
        stretches[-1].seconds += seconds
        return output

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        inputs = context.saved_tensors[:4]
        stretches, seconds = context.cost
        # Five products to the forward's two, at a lower rate.
        stretches[-1].seconds += 3 * seconds
        return *(None if each is None else torch.empty_like(each) for each in inputs), None, None
