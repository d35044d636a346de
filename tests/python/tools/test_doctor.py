"""`twinmem doctor`, on this machine and on the figures of worse ones."""

import json
import os

import pytest
import torch

import twinmem
from support import DEVICE
from twinmem import _core
from twinmem._cli import main
from twinmem._tools import doctor as _doctor

GIB = 1 << 30
CHECKS = ["versions", "device", "host_memory", "pinning", "link", "cpu_update", "training"]
GOOD_LINK = {
    "pinned": True,
    "pin_bytes_per_second": 5e9,
    "h2d_bytes_per_second": 25e9,
    "d2h_bytes_per_second": 24e9,
    "both_bytes_per_second": 20e9,
}


@pytest.fixture
def quick(monkeypatch):
    measure = _core.measure_cpu_update_rate
    monkeypatch.setattr(_core, "measure_cpu_update_rate", lambda rule: measure(rule, 1 << 16))


def test_a_disk_is_measured_if_one_is_named(capsys, quick, tmp_path, monkeypatch):
    measure = _core.measure_disk
    monkeypatch.setattr(_core, "measure_disk", lambda folder, _: measure(folder, 4 << 20))
    assert main(["doctor", "--device", DEVICE, "--json", "--disk", str(tmp_path)]) == 0
    figures = json.loads(capsys.readouterr().out)["checks"]["disk"]["figures"]
    assert min(figures[f"{way}_bytes_per_second"] for way in ("read", "write")) > 0
    assert not list(tmp_path.iterdir())
    assert main(["doctor", "--device", DEVICE, "--disk", str(tmp_path / "missing")]) == 1
    assert "No such file" in capsys.readouterr().out
    monkeypatch.setattr(_core, "measure_disk", lambda *_: figures | {"in_ram": True})
    assert "tmpfs" in _doctor._check_disk(str(tmp_path)).fix


def test_a_working_machine_passes(capsys, quick):
    assert main(["doctor", "--device", DEVICE, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    checks = report["checks"]
    assert report["ok"]
    assert list(checks) == CHECKS
    assert checks["versions"]["figures"]["twinmem"] == twinmem.__version__
    memory = checks["host_memory"]["figures"]
    assert 0 < memory["usable_bytes"] <= memory["total_bytes"]
    assert min(checks["link"]["figures"].values()) > 0
    assert checks["cpu_update"]["figures"]["parameters_per_second"] > 0
    assert 1 <= checks["cpu_update"]["figures"]["cores"] <= len(os.sched_getaffinity(0))
    assert checks["training"]["figures"]["evictions"] > 0
    assert all((check["fix"] is None) == (check["status"] == "ok") for check in checks.values())


@pytest.mark.emulated
def test_the_measured_rates_keep_within_the_links():
    link = _core.measure_link(twinmem.Device("emulated", bytes_per_second=1e8), 1 << 20)
    assert all(0 < link[f"{way}_bytes_per_second"] <= 1e8 for way in ("h2d", "d2h", "both"))


def test_a_missing_gpu_is_an_error_if_it_was_asked_for(capsys, quick):
    assert main(["doctor", "--device", "cuda:99"]) == 1
    output = capsys.readouterr().out
    assert 'error    device       cannot open "cuda:99"' in output
    assert "Fix: " in output
    assert "host memory" in output
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", "--device", "gpu"])


@pytest.mark.parametrize(
    ("cuda", "available", "visible", "fix"),
    [
        (None, False, None, "CUDA build of PyTorch"),
        ("13.0", True, None, "CUDA Toolkit 13.0"),
        ("13.0", False, "", "CUDA_VISIBLE_DEVICES is ''"),
        ("13.0", False, None, "nvidia-smi"),
    ],
)
def test_each_cause_of_a_missing_gpu_has_its_fix(monkeypatch, cuda, available, visible, fix):
    monkeypatch.setattr(_core, "describe_machine", lambda: {"gpu_count": 0})
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    finding = _doctor._check_device(twinmem.Device("emulated"), "auto")
    assert finding.status == "warning"
    assert fix in finding.fix


def test_a_warning_fails_only_with_strict(monkeypatch, capsys):
    monkeypatch.setattr(
        _doctor, "examine", lambda *_: {"link": _doctor.Finding("slow").warn("No.")}
    )
    assert (main(["doctor"]), main(["doctor", "--strict"])) == (0, 1)


def test_a_check_that_raises_is_an_error_and_the_others_go_on(monkeypatch, quick):
    def refuse(*_):
        raise twinmem.OutOfMemoryError("full\nand more")

    monkeypatch.setattr(_core, "measure_link", refuse)
    findings = _doctor.examine(DEVICE)
    assert (findings["link"].status, findings["link"].summary) == ("error", "full")
    assert findings["training"].status == "ok"


def test_a_poor_link_gets_its_fix():
    assert _doctor._check_link(GOOD_LINK, False).fix is None
    assert _doctor._check_pinning(GOOD_LINK).fix is None
    assert "x16" in _doctor._check_link(GOOD_LINK | {"d2h_bytes_per_second": 3e9}, False).fix
    assert "NUMA" in _doctor._check_link(GOOD_LINK | {"both_bytes_per_second": 12e9}, False).fix
    assert "ulimit" in _doctor._check_pinning(GOOD_LINK | {"pinned": False}).fix


@pytest.mark.parametrize(("usable", "status"), [(2 * GIB, "warning"), (40 * GIB, "ok")])
def test_a_tight_container_is_noticed(monkeypatch, usable, status):
    machine = {"available_host_bytes": usable, "physical_host_bytes": 64 * GIB}
    monkeypatch.setattr(_core, "describe_machine", lambda: machine)
    assert _doctor._check_host_memory(None).status == status


@pytest.mark.parametrize(
    ("threads", "cores", "fix"),
    [(14, 16, None), (1, 16, "LOCAL_WORLD_SIZE"), (1, 2, None), (1, 1, None)],
)
def test_threads_are_compared_with_usable_cores(monkeypatch, quick, threads, cores, fix):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(_core, "cpu_thread_count", lambda: threads)
    monkeypatch.setattr(_core, "describe_machine", lambda: {"usable_cores": cores})
    found = _doctor._check_cpu().fix
    assert found is None if fix is None else fix in found
