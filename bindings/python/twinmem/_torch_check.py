"""Loads PyTorch's libraries, and refuses a version that the extension was not built for."""

from pathlib import Path

import torch

_built_for = Path(__file__).with_name("_built_for.txt").read_text(encoding="ascii").strip()

if torch.__version__.split(".")[:2] != _built_for.split(".")[:2]:
    raise ImportError(
        f"twinmem was built for PyTorch {_built_for}, but {torch.__version__} is installed, and "
        "the C++ interface changes with each minor version. Build it again from its source folder "
        "with: pip install --no-build-isolation --force-reinstall --no-deps ."
    )
