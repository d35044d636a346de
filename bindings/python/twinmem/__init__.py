"""Train PyTorch models whose weights, gradients and optimizer state do not fit on the GPU."""

from twinmem import _torch_check  # noqa: F401

# isort: split
from twinmem import _placement, _traces, optim, policies
from twinmem._core import (
    Device,
    IterationStats,
    Ledger,
    MemoryStats,
    RankStats,
    SamplingMemoryMonitor,
    ShardedParam,
    ShardedTensor,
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
    trust_ops,
)
from twinmem._errors import (
    DeviceError,
    DiskError,
    Error,
    HostMemoryError,
    InvalidArgumentError,
    OutOfMemoryError,
    PolicyError,
    StateError,
)
from twinmem._kinds import TensorKind
from twinmem._manage import manage
from twinmem._placement import *  # noqa: F403
from twinmem._report.report import Report, report
from twinmem._runtime.runtime import Runtime
from twinmem._sharding.options import Sharding
from twinmem._sharding.runtime import ShardedRuntime
from twinmem._tools.parameter_tracer import OpHook, ParameterTracer, TracedOp, TrainingPhase
from twinmem._tools.plan import Plan, plan
from twinmem._traces import *  # noqa: F403
from twinmem.integrations.trainer import managed_trainer

__version__ = "0.1.0"

__all__ = [
    "Device",
    "DeviceError",
    "DiskError",
    "Error",
    "HostMemoryError",
    "InvalidArgumentError",
    "IterationStats",
    "Ledger",
    "MemoryStats",
    "OpHook",
    "OutOfMemoryError",
    "ParameterTracer",
    "Plan",
    "PolicyError",
    "RankStats",
    "Report",
    "Runtime",
    "SamplingMemoryMonitor",
    "ShardedParam",
    "ShardedRuntime",
    "ShardedTensor",
    "Sharding",
    "StateError",
    "StatefulTensor",
    "StatefulTensorManager",
    "SyncMemoryMonitor",
    "TensorKind",
    "TensorState",
    "TracedOp",
    "TrainingPhase",
    "alloc_storage",
    "format_bytes",
    "free_storage",
    "manage",
    "managed_trainer",
    "memory_usage",
    "move_inline",
    "move_to_cpu",
    "optim",
    "plan",
    "policies",
    "report",
    "tensor_move",
    "trust_ops",
]
__all__ += _placement.__all__
__all__ += _traces.__all__
