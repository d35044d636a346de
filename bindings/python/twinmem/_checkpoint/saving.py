"""`Runtime.save` and `Runtime.load`. The core does the files; this says what goes in them."""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from twinmem import _errors
from twinmem._checkpoint.filling import checked_path, open_reader
from twinmem._checkpoint.parts import MODEL, Part, match, model_parts, saved_name, some_of
from twinmem._checkpoint.plain_data import Node, decode, encode
from twinmem._checkpoint.saved_optimizer import SavedOptimizer, Shelf
from twinmem._core import CheckpointWriter, Piece
from twinmem._core import Runtime as CoreRuntime
from twinmem._errors import InvalidArgumentError
from twinmem._optim.managed import ManagedOptimizers
from twinmem._traces import PathLike

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")


class CheckpointMethods:
    """The part of `Runtime` that deals with checkpoints."""

    _core: CoreRuntime
    _model: nn.Module
    _optimizers: ManagedOptimizers
    _checkpoint_group: ProcessGroup | None = None

    def save(self, folder: PathLike, extra: Any = None) -> None:
        """Writes the weights, the buffers, the managed optimizers and PyTorch's random state.

        A checkpoint that was in `folder` stays whole until the new one is. `extra` is any nest of
        numbers, strings and tensors, such as a scheduler's state dict; `load` returns it.
        """
        path = checked_path(folder)
        rank = self._rank
        writers: list[CheckpointWriter] = []

        def begin() -> str:
            self._optimizers.let_go_of_dropped()
            self._flush("save")
            if rank == 0:
                writers.append(CheckpointWriter(path))
            return writers[0].id if writers else ""

        def write(save_id: str) -> tuple[str, Node]:
            pieces, description = self._describe(extra)
            return CheckpointWriter.write(path, save_id, rank, pieces), description

        def commit(shares: list[tuple[str, Node]]) -> None:
            for writer in writers:
                whole = _joined([description for _, description in shares])
                writer.commit([index for index, _ in shares], json.dumps(whole))

        try:
            save_id = self._on_all_ranks(begin)[0]
            shares = self._on_all_ranks(lambda: write(save_id))
            self._on_all_ranks(lambda: commit(shares))
        finally:
            for writer in writers:
                writer.close()

    def load(self, path: PathLike, optimizers: bool = True) -> Any:
        """Resumes from a checkpoint, and returns its `extra`. If any check fails, nothing changes.

        With `optimizers=False`, or from safetensors files of another program, it loads the weights
        and buffers alone.
        """
        loads: list[_Load] = []
        # State that is made in inference mode could never be updated.
        with torch.inference_mode(False):
            self._on_all_ranks(lambda: loads.append(_Load(self, path, optimizers)))
            self._on_all_ranks(loads[0].reserve)
            self._on_all_ranks(loads[0].read)
            self._flush("load")
        self._loaded()
        return loads[0].extra

    def _checkpoint_parts(self) -> list[Part]:
        return model_parts(self._model)

    def _loaded(self) -> None:
        """For a subclass that keeps copies of the weights."""

    def _flush(self, operation: str) -> None:
        self._optimizers.flush()
        self._core.quiesce(operation)

    @property
    def _rank(self) -> int:
        return 0 if self._checkpoint_group is None else self._checkpoint_group.rank()

    def _on_all_ranks(self, call: Callable[[], T]) -> list[T]:
        """Every rank's result. If one fails all do, so that none waits for it."""
        group = self._checkpoint_group
        if group is None:
            return [call()]
        result, failure = None, None
        try:
            result = call()
        except Exception as error:
            failure = error
        shares: list[Any] = [None] * group.size()
        report = None if failure is None else (type(failure).__name__, str(failure))
        torch.distributed.all_gather_object(shares, (result, report), group)
        if failure is not None:
            raise failure
        for rank, (_, report) in enumerate(shares):
            if report is not None:
                raise getattr(_errors, report[0], _errors.Error)(f"on rank {rank}: {report[1]}")
        return [result for result, _ in shares]

    def _describe(self, extra: Any) -> tuple[list[Piece], Node]:
        rank, device = self._rank, self._core.device.torch_device
        parts = self._checkpoint_parts()
        pieces = [part.piece(MODEL) for part in parts if part.is_written_by(rank)]
        description: Node = {}
        for kind, optimizers in (
            ("optimizer", [step.optimizer for step in self._optimizers.steps]),
            ("companion", self._optimizers.companions()),
        ):
            described = description[f"{kind}s"] = []
            for index, optimizer in enumerate(optimizers):
                shelf = Shelf(f"{kind}{index}", device)
                described.append(SavedOptimizer(optimizer, parts, shelf).describe(rank))
                pieces += shelf.pieces
        shelf = Shelf("extra", device)
        random = {"cpu": torch.get_rng_state()}
        if device.type == "cuda":
            random["cuda"] = torch.cuda.get_rng_state(device)
        description["random"] = [encode(random, f"random.{rank}", shelf.store)]
        if rank == 0:
            states = {name: module.get_extra_state() for name, module in _stateful(self._model)}
            description["modules"] = encode(states, "modules", shelf.store)
            description["user"] = encode(extra, "extra", shelf.store)
        return pieces + shelf.pieces, description


class _Load:
    """One load. Making it checks everything, and only `read` changes anything."""

    def __init__(self, runtime: CheckpointMethods, path: PathLike, optimizers: bool) -> None:
        runtime._flush("load")
        self._runtime = runtime
        self._device = runtime._core.device.torch_device
        self._reader = reader = open_reader(path)
        self._optimizers: list[SavedOptimizer] = []
        self._shelf = Shelf("extra", self._device, reader.types("extra"))
        self._modules: dict[str, Any] = {}
        self._random: dict[str, torch.Tensor] = {}
        self.extra: Any = None
        parts = runtime._checkpoint_parts()
        self._parts, missing = match(runtime._model, parts, reader, path)
        if missing:
            raise InvalidArgumentError(
                f"{path} lacks {some_of(part.names[0] for part in missing)}. Build the model as it "
                "was when it was saved"
            )
        resumes = reader.is_checkpoint and optimizers and bool(runtime._optimizers.steps)
        reader.check([part.piece(MODEL) for part in self._parts], convert=not resumes)
        if reader.is_checkpoint:
            with _understood(path):
                self._check_description(json.loads(reader.extra), parts, optimizers)
        reader.check(self._shelf.pieces, convert=False)

    def _check_description(self, saved: Node | None, parts: list[Part], optimizers: bool) -> None:
        # A checkpoint that C++ wrote describes nothing.
        saved = saved or {"optimizers": [], "modules": {"dict": []}, "user": None}
        runtime, fetch = self._runtime, self._shelf.fetch
        self.extra = decode(saved["user"], fetch)
        self._modules = dict(decode(saved["modules"], fetch))
        if lacking := [name for name, _ in _stateful(runtime._model) if name not in self._modules]:
            raise InvalidArgumentError(f"the checkpoint lacks {some_of(lacking)}")
        if not optimizers:
            return
        if not runtime._optimizers.steps:
            if saved["optimizers"]:
                warnings.warn(
                    "the checkpoint has optimizer state, but no optimizer is managed yet, so only "
                    "the weights were loaded. Pass optimizers=False if that is meant",
                    stacklevel=6,
                )
            return
        self._check_managed(saved["optimizers"], parts)
        self._check_companions(saved.get("companions", []), parts)
        group = runtime._checkpoint_group
        if len(saved["random"]) == (1 if group is None else group.size()):
            self._random = dict(decode(saved["random"][runtime._rank], fetch))

    def _check_managed(self, saved: list[Node], parts: list[Part]) -> None:
        managed = self._runtime._optimizers
        if len(saved) < len(managed.steps):
            managed.let_go_of_dropped()
        # It may hold optimizers that the program has dropped by now.
        steps = [step() for step in managed.joined]
        if len(saved) != len(steps):
            steps = list(managed.steps)
        if len(saved) != len(steps):
            raise InvalidArgumentError(
                f"the checkpoint has {len(saved)} optimizers, but the runtime {len(steps)}. "
                "Pass optimizers=False to load the weights alone"
            )
        for index, step in enumerate(steps):
            if step is not None:
                self._check_optimizer(f"optimizer{index}", step.optimizer, saved[index], parts)

    def _check_companions(self, saved: list[Node], parts: list[Part]) -> None:
        present = self._runtime._optimizers.companions()
        if len(saved) != len(present):
            warnings.warn(
                f"the checkpoint has {len(saved)} optimizers that wrap or lie inside the managed "
                f"ones, but the runtime {len(present)}, so their state was not loaded",
                stacklevel=7,
            )
            return
        for index, optimizer in enumerate(present):
            self._check_optimizer(f"companion{index}", optimizer, saved[index], parts)

    def _check_optimizer(
        self, section: str, optimizer: Optimizer, saved: Node, parts: list[Part]
    ) -> None:
        shelf = Shelf(section, self._device, self._reader.types(section))
        self._optimizers.append(SavedOptimizer(optimizer, parts, shelf))
        self._optimizers[-1].check(saved, self._reader)

    def reserve(self) -> None:
        for optimizer in self._optimizers:
            optimizer.reserve(self._runtime._core)

    def read(self) -> None:
        runtime, reader = self._runtime, self._reader
        # An optimizer that keeps more precision than the weights must hear of each write.
        steps = runtime._optimizers.steps
        announce = not self._optimizers and any(hasattr(step, "flush") for step in steps)
        for part in self._parts:
            with runtime._core.use([part.owner] if announce else [], True):
                reader.read([part.piece(MODEL)])
        for optimizer in self._optimizers:
            optimizer.read(reader)
        reader.read(self._shelf.pieces)
        for name, module in _stateful(runtime._model) if self._modules else ():
            module.set_extra_state(self._modules[name])
        if "cpu" in self._random:
            torch.set_rng_state(self._random["cpu"])
        if "cuda" in self._random and self._device.type == "cuda":
            torch.cuda.set_rng_state(self._random["cuda"], self._device)


def _stateful(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            yield saved_name(name, "_extra_state"), module


def _joined(descriptions: list[Node]) -> Node:
    whole = descriptions[0]
    for other in descriptions[1:]:
        whole["random"] += other["random"]
        for kind in ("optimizers", "companions"):
            for optimizer, share in zip(whole[kind], other[kind], strict=True):
                optimizer["state"] |= share["state"]
    return whole


@contextlib.contextmanager
def _understood(path: object) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"the index of {path} is damaged: {error!r}") from error
