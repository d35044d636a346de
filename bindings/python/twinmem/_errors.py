"""The errors that twinmem raises. A call that raises one has lost no data."""

import torch


class Error(RuntimeError):
    """The base of every twinmem error, also of those that pass through a PyTorch op."""


class InvalidArgumentError(Error, ValueError):
    """An argument that cannot be used, such as a size that does not parse."""


class StateError(Error):
    """A call that the present state of a tensor, manager or runtime does not allow."""


class OutOfMemoryError(Error, torch.OutOfMemoryError):
    """What is needed at once does not fit within a device limit."""


class HostMemoryError(Error):
    """The host limit, or the machine's RAM, cannot hold what must leave the device."""


class DiskError(HostMemoryError):
    """The disk below the host is full, or a read or a write has failed."""


class PolicyError(Error):
    """A policy failed or gave an answer that cannot be carried out."""


class DeviceError(Error):
    """The device is missing, or refused an operation."""


for _error in (Error, DiskError, *Error.__subclasses__()):
    _error.__module__ = "twinmem"
