"""The package as it is installed: its libraries, its version check and its type stubs."""

import ast
import importlib
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import twinmem
from twinmem import _torch_check

PACKAGE = Path(twinmem.__file__).resolve().parent
ROOT = Path(__file__).parents[2]


def output_of(*command):
    if shutil.which(command[0]) is None:
        pytest.skip(f"needs {command[0]}")
    return subprocess.run(command, capture_output=True, text=True, check=True, env={}).stdout


@pytest.mark.parametrize("pattern", ["_core.*.so", "lib/libtwinmem.so"])
def test_the_package_needs_no_system_abseil_or_spdlog(pattern):
    (library,) = PACKAGE.glob(pattern)
    found = dict(re.findall(r"(\S+) => (.*?)(?: \(0x\w+\))?$", output_of("ldd", library), re.M))
    assert not [name for name in found if name.startswith(("libspdlog", "libfmt"))]
    for name in (name for name in found if name.startswith("libabsl")):
        assert Path(found[name]).resolve().parent == PACKAGE / "lib"
    paths = re.findall(r"R(?:UN)?PATH.*\[(.*)\]", output_of("readelf", "--dynamic", library))
    assert paths in (["$ORIGIN"], ["$ORIGIN/lib"])


def test_another_pytorch_gets_one_clear_message(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.1")
    with pytest.raises(ImportError, match=r"(?s)built for PyTorch 2\.\d+.*2\.99\.1.*pip install"):
        importlib.reload(_torch_check)


def test_another_patch_release_is_accepted(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.__version__.rsplit(".", 1)[0] + ".77+local")
    assert importlib.reload(_torch_check) is _torch_check


def check_in(folder, built_for):
    if built_for is not None:
        version = ".".join(torch.__version__.split(".")[:2])
        (folder / "_built_for.txt").write_text(f"{version} {built_for}\n")
    runpy.run_path(shutil.copy(_torch_check.__file__, folder))


@pytest.mark.parametrize(("cuda", "words"), [(None, "without CUDA"), ("12.8", "with CUDA 12.8")])
def test_a_pytorch_for_another_cuda_is_refused(monkeypatch, tmp_path, cuda, words):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(ImportError, match=f"with CUDA 13, but .* {words} is installed"):
        check_in(tmp_path, "13")


def test_a_build_without_cuda_warns_on_a_machine_with_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.warns(UserWarning, match="built without the CUDA Toolkit"):
        check_in(tmp_path, "")


def test_the_source_folder_says_that_it_is_not_built(tmp_path):
    with pytest.raises(ImportError, match="not a built package"):
        check_in(tmp_path, None)


def test_the_version_is_the_same_everywhere():
    assert f'\nversion = "{twinmem.__version__}"' in (ROOT / "pyproject.toml").read_text()
    assert f"VERSION {twinmem.__version__} " in (ROOT / "CMakeLists.txt").read_text()


def definitions_in(stub):
    """The stub without its imports and layout, which the formatter changes."""
    imports = (ast.Import, ast.ImportFrom)
    nodes = [node for node in ast.parse(stub).body if not isinstance(node, imports)]
    return [line.strip() for node in nodes for line in ast.unparse(node).splitlines()]


@pytest.mark.skipif(torch.__version__ >= "2.12", reason="its pybind11 words signatures differently")
def test_the_type_stubs_are_shipped_and_current():
    pytest.importorskip("pybind11_stubgen")
    generate = runpy.run_path(str(ROOT / ".ci" / "make_stubs.py"))["generate"]
    assert (PACKAGE / "py.typed").exists()
    shipped = (PACKAGE / "_core.pyi").read_text(encoding="utf-8")
    assert definitions_in(shipped) == definitions_in(generate()), "run `make stubs`"
