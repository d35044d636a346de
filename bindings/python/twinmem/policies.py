"""The built-in placement policies. Each can be subclassed, to change one of its methods."""

import os

from twinmem import _core
from twinmem._placement import Compiled

__all__ = ["Auto", "Const", "Cpu", "Cuda", "Gemini", "Lru", "Plugin", "Static"]


class Auto(Compiled):
    """Plans the whole iteration from the trace, and copies ahead of need. The default."""

    name = "auto"

    def __init__(self) -> None:
        super().__init__(_core.make_policy(b"auto"))


class Cpu(Compiled):
    """Evicts every held tensor."""

    name = "cpu"

    def __init__(self) -> None:
        super().__init__(_core.make_policy(b"cpu"))


class Cuda(Compiled):
    """Evicts nothing. What does not fit is an OutOfMemoryError."""

    name = "cuda"

    def __init__(self) -> None:
        super().__init__(_core.make_policy(b"cuda"))


class Lru(Compiled):
    """Evicts the tensor that has gone unused for longest."""

    name = "lru"

    def __init__(self) -> None:
        super().__init__(_core.make_policy(b"lru"))


class Const(Compiled):
    """Keeps model data within `budget`: a size, or a fraction of the capacity.

    By default the budget is the room in the tightest period.
    """

    name = "const"

    def __init__(self, budget: float | str | None = None) -> None:
        super().__init__(_core.const_policy(budget))


class Gemini(Compiled):
    """The rule of ColossalAI's Gemini.

    Args:
        warmup_non_model_ratio: The share of the capacity that warm-up leaves to other data.
        steady_cap_ratio: The share of the capacity that later iterations fill.
    """

    name = "gemini"

    def __init__(self, warmup_non_model_ratio: float = 0.8, steady_cap_ratio: float = 0.9) -> None:
        super().__init__(_core.gemini_policy(warmup_non_model_ratio, steady_cap_ratio))


class Static(Compiled):
    """Keeps fixed shares of the weights and of the optimizer state on the host between their uses.

    The rest leaves the device only if the limits leave no choice.
    """

    name = "static"

    def __init__(self, offload_param_frac: float = 0.0, offload_optim_frac: float = 1.0) -> None:
        super().__init__(_core.static_policy(offload_param_frac, offload_optim_frac))


class Plugin(Compiled):
    """A policy from a shared object, whose `create` gets `options`. Loading runs its code."""

    def __init__(self, path: str | os.PathLike[str], options: str = "") -> None:
        super().__init__(_core.load_policy(os.path.expanduser(path), options))
        self.name = self._native.name
