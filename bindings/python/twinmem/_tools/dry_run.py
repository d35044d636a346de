"""Runs a model's forward and backward on the meta device, to see its uses, memory and work.

Nothing is computed or allocated. An op is taken to last as long as its arithmetic, its traffic to
the GPU's memory or its launch, whichever is longest.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from twinmem._tensors import tensors_in
from twinmem._tools.fused_kernels import Attention, FusedLoss
from twinmem._torch.internals import TorchDispatchMode, storage_key

_aten = torch.ops.aten
_LAUNCH_SECONDS = 8e-6
# A runtime leaves smaller activations on the device.
_LEAST_PLACED_BYTES = 1 << 20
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
_PRODUCTS = (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm)


@dataclasses.dataclass(frozen=True)
class Gpu:
    flops_per_second: float
    memory_bytes_per_second: float


@dataclasses.dataclass(frozen=True)
class Activation:
    name: str
    bytes: int
    #: For the result of a costly op, what computing it takes.
    seconds: float = 0
    flops: float = 0


@dataclasses.dataclass
class Stretch:
    """The compute from one event to the next: a unit's first op, a gradient's arrival, or one of
    the last two fields."""

    unit: list[str] = dataclasses.field(default_factory=list)
    gradient: str | None = None
    seconds: float = 0
    start_bytes: int = 0
    peak_bytes: int = 0
    #: The forward is done with a saved tensor, or has made a result that could be kept.
    leaves: Activation | None = None
    #: Backward uses that tensor, or is about to compute that result again.
    returns: Activation | None = None


class _Saved:
    """A storage that autograd has saved. It does not keep it alive, so its end shows when a runtime
    could take it."""

    def __init__(self, activation: Activation, storage: torch.UntypedStorage) -> None:
        self.activation = activation
        self.storage = weakref.ref(storage)
        self.restored: torch.UntypedStorage | None = None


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
    """What `model` does in `train` is appended to `stretches`."""

    def __init__(self, model: nn.Module, gpu: Gpu) -> None:
        super().__init__()
        self.stretches = [Stretch()]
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
        self._saved: dict[int, weakref.ref[_Saved]] = {}
        self._saved_count = 0
        self._backward = False
        #: The results of each unit's costly ops, which a recomputation takes from the front.
        self._results: defaultdict[int, deque[Activation]] = defaultdict(deque)
        self._hooks = [
            weight.register_post_accumulate_grad_hook(self._arrival_of(name))
            for name, weight in weights.items()
            if weight.requires_grad
        ]

    def train(self, forward: Callable[[], torch.Tensor]) -> None:
        """Runs `forward`, and then backward from the loss that it returns."""
        with torch.enable_grad(), self:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                loss = forward()
            self._backward = True
            loss.backward()
        for hook in self._hooks:
            hook.remove()

    def fused_loss(self, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Stands in for a head and a loss that work on a few tokens at a time, as Liger's do."""
        flops = 6 * hidden.numel() * weight.shape[0]
        loss: torch.Tensor = FusedLoss.apply(hidden, weight)
        self._spend(flops / self._gpu.flops_per_second)
        return loss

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
        self._before_costly_op()
        output: torch.Tensor = Attention.apply(query, key, value, bias, self._spend, seconds)
        self._after_costly_op("attention", output, seconds, flops)
        return output

    def _spend(self, seconds: float) -> None:
        self.stretches[-1].seconds += seconds

    def _before_costly_op(self) -> None:
        # Backward's own ops run without gradients.
        if self._backward and torch.is_grad_enabled() and self._results[id(self._unit)]:
            self._begin(returns=self._results[id(self._unit)].popleft())

    def _after_costly_op(self, op: str, result: torch.Tensor, seconds: float, flops: float) -> None:
        if not self._backward:
            made = Activation(f"kept {op} {len(self.stretches)}", result.nbytes, seconds, flops)
            self._results[id(self._unit)].append(made)
            self._begin(leaves=made)

    def _pack(self, tensor: torch.Tensor) -> Any:
        key = storage_key(tensor)
        storage = tensor.untyped_storage()
        if key not in self._live or storage.nbytes() < _LEAST_PLACED_BYTES:
            return tensor.detach()
        saved = self._saved[key]() if key in self._saved else None
        if saved is None:
            self._saved_count += 1
            saved = _Saved(Activation(f"activation {self._saved_count}", storage.nbytes()), storage)
            self._saved[key] = weakref.ref(saved)
        return saved, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()

    def _unpack(self, packed: Any) -> torch.Tensor:
        if isinstance(packed, torch.Tensor):
            return packed
        saved, dtype, offset, shape, stride = packed
        if (storage := saved.storage()) is None:
            self._begin(returns=saved.activation)
            memory = torch.empty(saved.activation.bytes, dtype=torch.uint8, device="meta")
            # From here on it stays for as long as autograd holds it.
            storage = saved.restored = memory.untyped_storage()
            saved.storage = weakref.ref(storage)
        return torch.empty(0, dtype=dtype, device="meta").set_(storage, offset, shape, stride)

    def _begin(self, **event: Any) -> None:
        live = self._live_bytes
        self.stretches.append(Stretch(start_bytes=live, peak_bytes=live, **event))

    def _arrival_of(self, name: str) -> Callable[[torch.Tensor], None]:
        def arrived(weight: torch.Tensor) -> None:
            # From here on the gradient is model data.
            if weight.grad is not None and storage_key(weight.grad) in self._live:
                self._live[storage_key(weight.grad)]()
            weight.grad = None
            self._begin(gradient=name)

        return arrived

    def _forget(self, key: int, size: int) -> None:
        del self._live[key]
        self._live_bytes -= size
        if key in self._saved and (saved := self._saved.pop(key)()):
            self._begin(leaves=saved.activation)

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
        if func.is_view or func.overloadpacket is _aten.set_:
            return func(*args, **(kwargs or {}))
        if func is _aten._local_scalar_dense.default and args[0].is_meta:
            # A branch on a value takes the side of zero.
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        for tensor in tensors_in(args):
            unit = self._unit_of.get(storage_key(tensor), self._unit)
            if unit is not self._unit:
                self._unit = unit
                self._begin(unit=unit)
        is_product = func.overloadpacket in _PRODUCTS
        if is_product:
            self._before_costly_op()
        result, seconds = self._run(func, args, kwargs or {})
        for tensor in tensors_in(result):
            self._count(tensor)
        stretch = self.stretches[-1]
        stretch.seconds += seconds
        stretch.peak_bytes = max(stretch.peak_bytes, self._live_bytes)
        if is_product:
            flops = 2 * result.numel() * args[-1].shape[-2]
            self._after_costly_op(func.overloadpacket.__name__, result, seconds, flops)
        return result
