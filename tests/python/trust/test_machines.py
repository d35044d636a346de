"""What twinmem does on machines unlike the one that the tests run on."""

import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import twinmem

ROOT = Path(__file__).parents[3]
TRAINS = """
import torch, twinmem
from support import mlp
from twins import assert_like_plain, steps
torch.use_deterministic_algorithms(True)
device = twinmem.Device("cuda")
for limit in ("half", "deferred"):
    run = lambda model, optimizer, _: steps(model, optimizer, 4)
    assert_like_plain(device, run, limit, lambda: mlp(8, 1024), memory_limit="1GiB")
print(any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot()))
print(twinmem._core.measure_link(device, 1 << 20)["pinned"])
"""


@pytest.mark.gpu
@pytest.mark.parametrize("feature", ["", "host_register", "virtual_memory"])
def test_training_goes_on_without_a_feature_of_the_driver(feature):
    done = subprocess.run(
        [
            sys.executable,
            "-c",
            f"import sys; sys.path.append({str(ROOT / 'tests/python')!r}){TRAINS}",
        ],
        env=os.environ | {"TWINMEM_WITHOUT": feature},
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == [str(feature != "virtual_memory"), "True"], done.stderr
    assert ("leaves expandable segments off" in done.stderr) == (feature == "virtual_memory")


@pytest.mark.gpu
def test_a_user_of_vllm_is_told_what_to_set(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", types.ModuleType("vllm"))
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    with pytest.warns(UserWarning, match="PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False"):
        twinmem.manage(torch.nn.Linear(2, 2), device=device).close()


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("built_with", "fits"), [("'13.0'", True), ("'12.8'", False), ("None", True)]
)
def test_the_build_compares_the_toolkit_with_pytorchs_cuda(built_with, fits, tmp_path):
    (tmp_path / "version.py").write_text(f"cuda: Optional[str] = {built_with}\nhip = '6.1'\n")
    known = {"TORCH_ROOT": tmp_path, "CUDAToolkit_VERSION": "13.1", "CUDAToolkit_VERSION_MAJOR": 13}
    options = [f"-D{name}={value}" for name, value in known.items()]
    script = ROOT / "bindings" / "cmake" / "CheckToolkit.cmake"
    done = subprocess.run(["cmake", *options, "-P", script], capture_output=True, text=True)
    assert (done.returncode == 0) == fits
    assert ("built with CUDA 12.8" in done.stderr) != fits
