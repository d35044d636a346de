"""Loads PyTorch's libraries, and refuses a PyTorch that the extension was not built for."""

import warnings
from pathlib import Path

import torch

_REBUILD = (
    "Build it against this PyTorch, in twinmem's source folder:\n"
    "  pip install scikit-build-core\n"
    "  pip install --no-build-isolation --force-reinstall --no-deps ."
)


def _check() -> None:
    record = Path(__file__).with_name("_built_for.txt")
    if not record.exists():
        raise ImportError(f"{record.parent} is twinmem's source, not a built package. {_REBUILD}")
    version, _, cuda = record.read_text(encoding="ascii").strip().partition(" ")
    same_version = torch.__version__.split(".")[:2] == version.split(".")
    same_cuda = not cuda or (torch.version.cuda or "").split(".")[0] == cuda
    if not (same_version and same_cuda):
        wanted = f"{version} with CUDA {cuda}" if cuda else version
        has = f"with CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        raise ImportError(
            f"twinmem was built for PyTorch {wanted}, but PyTorch {torch.__version__} {has} is "
            f"installed, whose C++ interface differs. {_REBUILD}"
        )
    if not cuda and torch.version.cuda and torch.cuda.device_count() > 0:
        warnings.warn(
            "twinmem was built without the CUDA Toolkit, so it cannot use this machine's GPU. "
            f"Install the toolkit {torch.version.cuda}. {_REBUILD}",
            stacklevel=1,
        )


_check()
