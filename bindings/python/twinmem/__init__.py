"""Train PyTorch models whose weights, gradients and optimizer state do not fit on the GPU."""

from twinmem import _torch_check  # noqa: F401

# isort: split
from twinmem import policies
from twinmem._core import (
    NEVER,
    Device,
    IterationStats,
    Ledger,
    MemoryStats,
    PlacementPolicy,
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
from twinmem._runtime import Runtime, manage

__version__ = "0.1.0"

__all__ = [
    "NEVER",
    "Device",
    "DeviceError",
    "Error",
    "HostMemoryError",
    "InvalidArgumentError",
    "IterationStats",
    "Ledger",
    "MemoryStats",
    "OutOfMemoryError",
    "PlacementPolicy",
    "PolicyError",
    "Runtime",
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
    "manage",
    "memory_usage",
    "move_inline",
    "move_to_cpu",
    "policies",
    "tensor_move",
]
