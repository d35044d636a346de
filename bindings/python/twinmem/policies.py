"""The built-in placement policies."""

from twinmem._core import Auto, Cpu, Cuda

__all__ = ["Auto", "Cpu", "Cuda"]
