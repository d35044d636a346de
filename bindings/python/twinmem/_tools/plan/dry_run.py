"""Runs a model's forward and backward on the meta device, to see its uses, memory and work.

Nothing is computed or allocated. An op is taken to last as long as its arithmetic, its traffic to
the GPU's memory or its launch, whichever is longest.
"""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn

from twinmem._errors import Error
from twinmem._tensors import tensors_in
from twinmem._tools.plan.fused_kernels import Attention, FusedLoss
from twinmem._torch.internals import TorchDispatchMode, storage_key
from twinmem._torch.patches import Patch

_aten = torch.ops.aten
#: A transformer's layer runs under a thousand ops. A Python loop over tokens runs dozens for each.
MOST_OPS = 2_000_000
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


class TooManyOpsError(Error):
    """A dry run that may give up has reached `MOST_OPS`."""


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


class _Autocast(torch.autocast):
    """Some code turns autocast off for its weights' device, which PyTorch refuses for this one."""

    def __init__(self, device_type: str, *more: Any, **options: Any) -> None:
        super().__init__("cpu" if device_type == "meta" else device_type, *more, **options)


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
    """What `model` does in `train` is appended to `stretches`.

    The weights named in `quantized` stay in bf16 here. Each op on one is charged for unpacking it.
    """

    def __init__(
        self, model: nn.Module, gpu: Gpu, quantized: Collection[str] = (), gives_up: bool = False
    ) -> None:
        super().__init__()
        self._gives_up = gives_up
        self.stretches = [Stretch()]
        self._gpu = gpu
        self._unit: list[str] = []
        weights = dict(model.named_parameters())
        self._unit_of = {
            storage_key(weights[name]): unit for unit in _units(model) for name in unit
        }
        self._quantized = {storage_key(weights[name]) for name in quantized}
        self._model_data = {*self._unit_of, *map(storage_key, model.buffers())}
        self._live: dict[int, weakref.finalize[Any, Any]] = {}
        self._live_bytes = 0
        self._known: dict[object, tuple[Any, Any, torch.dtype, float]] = {}
        self._in_place_seconds: dict[object, float] = {}
        self._saved: dict[int, weakref.ref[_Saved]] = {}
        self._saved_count = 0
        self._backward = False
        self._op_count = 0
        #: The results of the costly ops by `_site`, which a recomputation takes from the front.
        self._results: defaultdict[object, deque[Activation]] = defaultdict(deque)
        self._hooks = [
            weight.register_post_accumulate_grad_hook(self._arrival_of(name))
            for name, weight in weights.items()
            if weight.requires_grad
        ]

    def train(self, forward: Callable[[], torch.Tensor]) -> None:
        """Runs `forward`, and then backward from the loss that it returns."""
        with torch.enable_grad(), self, contextlib.ExitStack() as stack:
            stack.callback(Patch(torch, "autocast", _Autocast).remove)
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                loss = forward()
            self._backward = True
            loss.backward()
        for hook in self._hooks:
            hook.remove()

    def fused_loss(self, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Stands in for a head and a loss that work on a few tokens at a time, as Liger's do."""
        flops = (6 if weight.requires_grad else 4) * hidden.numel() * weight.shape[0]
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
        site = self._site(query, key, value)
        self._before_costly_op(site)
        output: torch.Tensor = Attention.apply(query, key, value, bias, self._spend, seconds)
        self._after_costly_op("attention", site, output, seconds, flops)
        return output

    def touch(self, size: int) -> None:
        """Stands in for a kernel that reads and writes `size` bytes in all."""
        self._spend(max(size / self._gpu.memory_bytes_per_second, _LAUNCH_SECONDS))

    def _spend(self, seconds: float) -> None:
        self.stretches[-1].seconds += seconds

    def _site(self, *inputs: torch.Tensor) -> object:
        """Tells the ops of a unit apart, since its parts may be recomputed in another order."""
        weights = self._model_data.intersection(map(storage_key, inputs))
        return id(self._unit), frozenset(weights), *(each.shape for each in inputs)

    def _before_costly_op(self, site: object) -> None:
        # Backward's own ops run without gradients.
        if self._backward and torch.is_grad_enabled() and self._results[site]:
            self._begin(returns=self._results[site].popleft())

    def _after_costly_op(
        self, op: str, site: object, result: torch.Tensor, seconds: float, flops: float
    ) -> None:
        if not self._backward:
            made = Activation(f"kept {op} {len(self.stretches)}", result.nbytes, seconds, flops)
            self._results[site].append(made)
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
        if call in self._in_place_seconds:
            return args[0], self._in_place_seconds[call]
        result = func(*args, **kwargs)
        seconds = self._seconds(func, args, kwargs, result)
        if torch.Tag.pointwise in func.tags and result is args[0] and result.is_meta:
            self._in_place_seconds[call] = seconds
        elif (
            isinstance(result, torch.Tensor)
            and result.is_meta
            and storage_key(result) not in map(storage_key, tensors_in([args, kwargs]))
        ):
            self._known[call] = result.shape, result.stride(), result.dtype, seconds
        return result, seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._op_count += 1
        if self._op_count == MOST_OPS:
            if self._gives_up:
                raise TooManyOpsError
            warnings.warn(
                f"one pass of this model runs more than {MOST_OPS:,} ops, so the plan may take "
                "many minutes. It probably loops over its tokens in Python, as Mamba does without "
                "its fused kernels. A shorter sequence, such as --sequence 128, is quicker",
                stacklevel=1,
            )
        if func.is_view or func.overloadpacket is _aten.set_:
            return func(*args, **(kwargs or {}))
        if func is _aten._local_scalar_dense.default and args[0].is_meta:
            # A branch on a value takes the side of zero.
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        inputs, unpacked_bytes = list(tensors_in(args)), 0
        for tensor in inputs:
            key = storage_key(tensor)
            unit = self._unit_of.get(key, self._unit)
            if unit is not self._unit:
                self._unit = unit
                self._begin(unit=unit)
            unpacked_bytes += tensor.nbytes if key in self._quantized else 0
        # A runtime keeps no result of a quantising library's own kernels.
        site = (
            self._site(*inputs) if func.overloadpacket in _PRODUCTS and not unpacked_bytes else None
        )
        if site:
            self._before_costly_op(site)
        result, seconds = self._run(func, args, kwargs or {})
        for tensor in tensors_in(result):
            self._count(tensor)
        if unpacked_bytes:
            # The codes that it reads are at most half as large as what it writes.
            self.touch(unpacked_bytes * 3 // 2)
        stretch = self.stretches[-1]
        stretch.seconds += seconds
        stretch.peak_bytes = max(stretch.peak_bytes, self._live_bytes + unpacked_bytes)
        if site:
            flops = 2 * result.numel() * args[-1].shape[-2]
            self._after_costly_op(func.overloadpacket.__name__, site, result, seconds, flops)
        return result
