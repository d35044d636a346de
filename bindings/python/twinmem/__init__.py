"""Train PyTorch models whose weights, gradients and optimizer state do not fit on the GPU."""

from twinmem import _torch_check  # noqa: F401

# isort: split
from twinmem import (
    _parameter_tracer,
    _placement,
    _plan,
    _report,
    _runtime,
    _sharding,
    _traces,
    optim,
    policies,
)
from twinmem._core import (
    Device,
    IterationStats,
    Ledger,
    MemoryStats,
    SamplingMemoryMonitor,
    StatefulTensor,
    StatefulTensorManager,
    SyncMemoryMonitor,
    TensorState,
    alloc_storage,
    format_bytes,
    free_storage,
    memory_usage,
    move_inline,
    move_to_cpu,
    tensor_move,
)
from twinmem._errors import (
    DeviceError,
    Error,
    HostMemoryError,
    InvalidArgumentError,
    OutOfMemoryError,
    PolicyError,
    StateError,
)
from twinmem._kinds import TensorKind
from twinmem._parameter_tracer import *  # noqa: F403
from twinmem._placement import *  # noqa: F403
from twinmem._plan import *  # noqa: F403
from twinmem._report import *  # noqa: F403
from twinmem._runtime import *  # noqa: F403
from twinmem._sharding import *  # noqa: F403
from twinmem._traces import *  # noqa: F403
from twinmem._trainer import managed_trainer

__version__ = "0.1.0"

__all__ = [
    "Device",
    "DeviceError",
    "Error",
    "HostMemoryError",
    "InvalidArgumentError",
    "IterationStats",
    "Ledger",
    "MemoryStats",
    "OutOfMemoryError",
    "PolicyError",
    "SamplingMemoryMonitor",
    "StateError",
    "StatefulTensor",
    "StatefulTensorManager",
    "SyncMemoryMonitor",
    "TensorKind",
    "TensorState",
    "alloc_storage",
    "format_bytes",
    "free_storage",
    "managed_trainer",
    "memory_usage",
    "move_inline",
    "move_to_cpu",
    "optim",
    "policies",
    "tensor_move",
]
__all__ += _parameter_tracer.__all__
__all__ += _placement.__all__
__all__ += _plan.__all__
__all__ += _report.__all__
__all__ += _runtime.__all__
__all__ += _sharding.__all__
__all__ += _traces.__all__
