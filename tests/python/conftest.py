"""TWINMEM_TEST_DEVICE=cuda runs the tests on a GPU. TWINMEM_TEST_DELAY pauses each stream."""

import gc
import os
from pathlib import Path

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
# TRL and datasets would report each use to the hub.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")

import pytest
import torch

import twinmem
from support import DEVICE, ON_GPU


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line(
        "markers", "emulated: is about the emulated device, so a GPU run skips it"
    )
    config.addinivalue_line("markers", "download: fetches a model from the Hugging Face hub")
    torch.use_deterministic_algorithms(True)
    if not ON_GPU:
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("emulated") and ON_GPU:
        pytest.skip("is about the emulated device")


@pytest.fixture(autouse=True)
def usual_kernels():
    """Undoes a test's choice of kernels, so that later tests get the bits of a new process.

    torchao's `quantize_`, for one, turns TF32 on.
    """
    precision = torch.get_float32_matmul_precision()
    cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()
    yield
    torch.set_float32_matmul_precision(precision)
    torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)


@pytest.fixture
def device():
    """The twinmem.Device under test. What a test sets on it is undone afterwards."""
    opened = twinmem.Device(DEVICE)
    opened.inject_delays(float(os.environ.get("TWINMEM_TEST_DELAY", "0")), seed=1)
    yield opened
    opened.inject_delays(0)
    opened.set_memory_fraction(1)
    if ON_GPU and opened.capacity < opened.total_bytes:
        gc.collect()


@pytest.fixture(scope="session")
def build_dir():
    """The newest CMake build folder that has the library, for tests that run what it holds."""
    libraries = (Path(__file__).parents[2] / "build").glob("*/libtwinmem.so")
    newest = max(libraries, key=lambda library: library.stat().st_mtime, default=None)
    if newest is None:
        pytest.skip("needs the build folder that `make test` makes")
    return newest.parent


@pytest.fixture
def fresh_accelerate():
    """Accelerate keeps the settings of its first use for the whole process."""
    from accelerate.state import AcceleratorState, GradientState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(scope="module")
def quick_collections():
    """Each run of a Trainer collects garbage, which is slow with all that its imports have made."""
    from transformers import Trainer  # noqa: F401

    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
