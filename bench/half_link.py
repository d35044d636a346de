"""Runs a job with the GPU's link at half its rate. half_link.cpp says how."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch

from harness import Result, steady_seconds_per_call


@contextlib.contextmanager
def preloaded() -> Iterator[None]:
    """It reaches the programs that are started meanwhile, but not a mere fork."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cpp"), f"{folder}/half_link.so"
        subprocess.run(["c++", "-shared", "-fPIC", "-O1", source, "-o", library], check=True)
        with mock.patch.dict(os.environ, LD_PRELOAD=library):
            yield


def with_link_rate(measure: Callable[[], Result]) -> Result:
    """Adds the rate that the process really got."""
    host = torch.empty(128 << 20, dtype=torch.uint8, pin_memory=True)
    seconds = steady_seconds_per_call(lambda: host.cuda(non_blocking=True), 10)
    return measure() | {"link_bytes_per_second": host.nbytes / seconds}
