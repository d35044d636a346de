"""What `plan` needs to know of a model, whichever library builds it."""

from __future__ import annotations

import abc
import contextlib
import importlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from twinmem._errors import Error, InvalidArgumentError
from twinmem._tools.plan.dry_run import DryRun

MOST_TOKENS = 2**26
USE_A_TRACE = "Save a trace of a short run, and use `twinmem report` on that"
_MOST_MODULES = 100_000


class Subject(abc.ABC):
    """A config, with the way to build its model and to train that for one pass."""

    library_name: str
    #: The name of the model's class.
    name: str
    #: The config, as plain data.
    fields: Mapping[str, Any]
    #: What a reader of the plan should know about how the config was taken.
    notes: tuple[str, ...] = ()
    #: The parameters of the frozen models that go with it, such as a pipeline's encoders.
    companions: tuple[tuple[str, int], ...] = ()
    usual_sequence: int
    most_positions: int = MOST_TOKENS
    #: The longest sequence that the config provides for. Rotary positions can run past it.
    stated_positions: int = MOST_TOKENS
    #: Whether Liger's kernels and a fused loss can apply.
    is_language_model: bool = False

    def __eq__(self, other: object) -> bool:
        keys = ("name", "fields", "companions")
        return all(getattr(self, key) == getattr(other, key, None) for key in keys)

    def __hash__(self) -> int:
        return hash(self.name)

    @abc.abstractmethod
    def build(self, checkpointing: bool) -> nn.Module:
        """The model in bf16, in training mode. It is called with the meta device as the default."""

    @abc.abstractmethod
    def train(self, run: DryRun, model: Any, batch: int, length: int, fused_loss: bool) -> None:
        """Has `run` train the model on `batch` sequences of `length` tokens."""

    def length_within(self, length: int) -> int:
        """The longest sequence that the model takes, up to `length`."""
        return min(length, self.most_positions)

    @contextlib.contextmanager
    def without_weights(self) -> Iterator[None]:
        """Quiets the library, and names the model in whatever fails."""
        logging = library(self.library_name).logging
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            yield
        except Error:
            raise
        except Exception as error:
            raise Error(
                f"this {self.name} cannot run without its weights ({first_line(error)}). "
                f"{USE_A_TRACE}"
            ) from error
        finally:
            logging.set_verbosity(verbosity)


@contextlib.contextmanager
def on_meta_device() -> Iterator[None]:
    """For building a model. It ends one whose size some field has made absurd."""
    count = itertools.count()

    def counted(*_: object) -> None:
        if next(count) > _MOST_MODULES:
            raise InvalidArgumentError(
                f"the config describes more than {_MOST_MODULES:,} modules. Check its counts of "
                "layers and experts"
            )

    with torch.device("meta"), nn.modules.module.register_module_module_registration_hook(counted):
        yield


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise Error(f"this plan needs {name}. Run: pip install {name}") from None


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:300]


def head_of(model: nn.Module) -> Any:
    """The layer that makes a language model's logits, or None."""
    return getattr(model, "get_output_embeddings", lambda: None)()
