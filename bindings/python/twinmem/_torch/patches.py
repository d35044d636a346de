"""Everything that twinmem replaces in PyTorch's modules and objects, and how to undo it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import threading
import types
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import nn
from torch._dynamo.callback import callback_handler
from torch._subclasses import meta_utils
from torch.autograd.function import BackwardCFunction
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from twinmem._errors import StateError

T = TypeVar("T")

#: The dispatch key that marks managed tensors.
_KEY = torch._C._dispatch_key_parse("DeferredInit")


class Undoable(Protocol):
    def remove(self) -> None: ...


class Patch:
    """Gives a class, a module or an object another attribute, until `remove`."""

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._owner, self._name, self._value = owner, name, value
        self._replaced = vars(owner).get(name)
        self._set(value)

    def _set(self, value: object) -> None:
        # An object's own `__setattr__` may forward to something that it wraps.
        kind: Any = type(self._owner) if isinstance(self._owner, type) else object
        if value is None:
            kind.__delattr__(self._owner, self._name)
        else:
            kind.__setattr__(self._owner, self._name, value)

    def remove(self) -> None:
        """It does nothing if someone else has patched the attribute since."""
        if vars(self._owner).get(self._name) is self._value:
            self._set(self._replaced)


def patch_method(owner: object, name: str, function: Callable[..., Any]) -> Patch:
    """Replaces a method of one object. `function` takes that object first."""
    return Patch(owner, name, types.MethodType(function, owner))


def _around(owner: object, name: str, wrapper: Callable[..., Any]) -> Patch:
    """`wrapper` is given the original function, and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return Patch(owner, name, patched)


def _before(owner: object, name: str, first: Callable[..., object]) -> Patch:
    hidden = torch.compiler.disable(first)

    def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        hidden(*args, **kwargs)
        return original(*args, **kwargs)

    return _around(owner, name, wrapper)


class SharedPatches(Generic[T]):
    """Patches of the whole process, which last from their first user until the last one leaves."""

    def __init__(self, install: Callable[[], list[Undoable]]) -> None:
        self._install = install
        self._installed: list[Undoable] = []
        self._forget_users()
        # A forked child cannot ask the core.
        os.register_at_fork(after_in_child=self._forget_users)

    def _forget_users(self) -> None:
        self._users: weakref.WeakSet[T] = weakref.WeakSet()
        self._lock = threading.RLock()

    def users(self) -> list[T]:
        with self._lock:
            return list(self._users)

    def join(self, user: T) -> None:
        with self._lock:
            self._installed = self._installed or self._install()
            self._users.add(user)

    def leave(self, user: T) -> None:
        with self._lock:
            self._users.discard(user)
            while self._installed and not self._users:
                self._installed.pop().remove()


def before_swap(check: Callable[[torch.Tensor], None]) -> Patch:
    """Shows both tensors of `torch.utils.swap_tensors` to `check`."""

    def check_both(t1: torch.Tensor, t2: torch.Tensor) -> None:
        check(t1)
        check(t2)

    return _before(torch.utils, "swap_tensors", check_both)


def before_raw_reads(settle: Callable[[], None]) -> list[Undoable]:
    """Calls `settle` before what reads the storages of Parameters with no op: the savers of
    TorchScript, pickling, and `untyped_storage`, with which safetensors starts."""
    savers = ("save", "save_to_buffer", "_save_for_mobile", "_save_to_buffer_for_mobile")
    return [
        _before(owner, name, lambda *_, **__: settle())
        for owner, names in (
            (torch._C.ScriptModule, savers),
            (nn.Parameter, ("__reduce_ex__", "untyped_storage")),
        )
        for name in names
    ]


def around_constructors() -> list[Undoable]:
    """`new` and `new_tensor` take the device from a tensor's highest dispatch key, and fail on
    twinmem's. They need only the dtype and the device, so an empty tensor stands in."""

    @torch.compiler.disable
    def construct(original: Callable[..., Any], like: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch._C._dispatch_keys(like).has(_KEY):
            like = torch.empty(0, dtype=like.dtype, device=like.device)
        return original(like, *args, **kwargs)

    return [_around(torch.Tensor, name, construct) for name in ("new", "new_tensor")]


def around_storage_copies(
    is_spilled: Callable[[Any], bool], copy_spilled: Callable[[Any, Any], bool]
) -> list[Undoable]:
    """Has `copy_spilled(target, source)` try each copy of a whole storage first. Savers ask for the
    address before they read, so `is_spilled` can refuse a storage there."""
    kind = torch.UntypedStorage

    def copy(original: Callable[..., Any], target: Any, source: Any, *args: Any, **kw: Any) -> Any:
        if isinstance(source, kind) and copy_spilled(target, source):
            return target
        return original(target, source, *args, **kw)

    def write(original: Callable[..., Any], storage: Any, *args: Any) -> Any:
        in_ram = kind(storage.nbytes()).copy_(storage) if is_spilled(storage) else storage
        return original(in_ram, *args)

    return [
        _around(kind, "copy_", copy),
        _around(kind, "_write_file", write),
        _before(kind, "data_ptr", is_spilled),
    ]


def before_compiling(callback: Callable[[], None]) -> Patch:
    # A registered callback would be dropped by `torch.compiler.reset()`.
    return _before(callback_handler, "run_start_callbacks", lambda *_: callback())


def around_compiled_graphs(
    run: Callable[[Callable[..., Any], Sequence[Any], Collection[int]], Any],
    built: Callable[[], None],
) -> list[Undoable]:
    """Has Inductor call `run(graph, inputs, indices of those it writes)`, and `built` for each new
    graph."""
    from torch._inductor.output_code import CompiledFxGraph

    fields = {field.name for field in dataclasses.fields(CompiledFxGraph)}
    if "mutated_input_idxs" not in fields or "__call__" not in vars(CompiledFxGraph):

        def refuse() -> None:
            raise StateError(
                f"twinmem cannot see the compiled graphs of PyTorch {torch.__version__}. Run "
                "without torch.compile, or upgrade twinmem"
            )

        return [before_compiling(refuse)]

    def call(original: Callable[..., Any], graph: CompiledFxGraph, inputs: Sequence[Any]) -> Any:
        return run(functools.partial(original, graph), inputs, graph.mutated_input_idxs)

    return [
        _around(CompiledFxGraph, "__call__", call),
        _before(CompiledFxGraph, "post_compile", lambda *_, **__: built()),
    ]


def around_saved_tensors(run: Callable[[Callable[[Any], Any], Any], Any]) -> Patch:
    """Has a custom function's `ctx.saved_tensors` call `run(PyTorch's getter, ctx)`."""
    getter = vars(torch._C._FunctionBase)["saved_tensors"].__get__
    return Patch(BackwardCFunction, "saved_tensors", property(functools.partial(run, getter)))


@functools.cache
def see_ops_inside(kind: type) -> None:
    """PyTorch hides what a subclass's `__torch_dispatch__` does from the higher dispatch keys. This
    shows it to twinmem's key again. It lasts, since views of managed tensors keep that key."""
    original = inspect.getattr_static(kind, "__torch_dispatch__")
    function = getattr(original, "__func__", original)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        with torch._C._SetExcludeDispatchKeyGuard(_KEY, False):
            return function(*args, **kwargs)

    hidden = torch.compiler.disable(dispatch)
    Patch(kind, "__torch_dispatch__", hidden if function is original else type(original)(hidden))


def hide_gradient_shares() -> Patch:
    """Dynamo copies an input with its `.grad`, and fails on a share, whose shape differs."""

    def whole_gradient(gradient_of: Callable[..., Any], tensor: torch.Tensor) -> Any:
        gradient = gradient_of(tensor)
        return gradient if gradient is None or gradient.shape == tensor.shape else None

    return _around(meta_utils, "safe_grad", whole_gradient)


def after_any_step(callback: Callable[[Optimizer], None]) -> Undoable:
    def hook(optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            callback(optimizer)

    handle: Undoable = register_optimizer_step_post_hook(hook)
    return handle


def around_loading_modules(wrapper: Callable[..., Any]) -> Patch:
    """`wrapper` is given `Module.load_state_dict`, and then its arguments."""
    return _around(nn.Module, "load_state_dict", wrapper)
