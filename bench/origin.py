"""Says where results come from: the host, the commit and the versions of the packages."""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path

import torch

import rates
from harness import Result, ram_bytes

PACKAGES = (
    "twinmem torch transformers accelerate peft diffusers liger_kernel deepspeed roundpipe "
    "bitsandbytes flashoptim torchao trl"
)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def commit() -> str | None:
    """The checkout's commit, and a digest of any changes to its code. None without a checkout."""

    def git(*arguments: str) -> str:
        root = Path(__file__).parents[1]
        return subprocess.check_output(["git", *arguments], cwd=root, text=True).strip()

    try:
        head = git("rev-parse", "--short", "HEAD")
        changes = git("diff", "HEAD", "--", ".", ":!*.md", ":!*.png", ":!bench/*.json")
    except (OSError, subprocess.CalledProcessError):
        return None
    return f"{head}+{_digest(changes)}" if changes else head


def measure() -> Result:
    """It starts CUDA, so it needs a process of its own."""
    card = torch.cuda.get_device_properties(0)
    cpu = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    packages = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for name in PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    return {
        "host": {
            # Two hosts of one make differ in speed by 10% and more, so the card tells them apart.
            "id": _digest(str(card.uuid)),
            "gpu": card.name,
            "cpu": cpu[1] if cpu else platform.machine(),
            "cores": len(os.sched_getaffinity(0)),
            "ram_gib": round(ram_bytes("MemTotal") / 2**30),
        },
        "rates": rates.machine(),
        "packages": packages,
        "date": datetime.date.today().isoformat(),
    }
