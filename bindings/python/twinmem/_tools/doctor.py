"""`twinmem doctor`: what this machine offers, and a fix for whatever is wrong with it."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import json
import os
import platform
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

import twinmem
from twinmem import _core
from twinmem._core import Device, format_bytes
from twinmem._tools.rules import OPTIMIZER_NAMES, rule_of

_MIB = 1 << 20
_WAYS = ("h2d", "d2h", "both")
# A full link of PCIe 3, the oldest in use, carries about 12 GB/s.
_SLOW_LINK = 10e9
_SLOW_PINNING = 0.5e9
# A SATA drive carries about 0.5 GB/s, and any NVMe drive more than this.
_SLOW_DISK = 1e9


@dataclasses.dataclass
class Finding:
    summary: str
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)
    status: Literal["ok", "warning", "error"] = "ok"
    fix: str | None = None

    def warn(self, fix: str) -> Finding:
        return dataclasses.replace(self, status="warning", fix=fix)


def _rate(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e9:.1f} GB/s"


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8", errors="replace").split()
    except OSError:
        return []


def _check_versions() -> Finding:
    cuda = torch.version.cuda
    return Finding(
        f"twinmem {twinmem.__version__}, PyTorch {torch.__version__} "
        f"{f'with CUDA {cuda}' if cuda else 'without CUDA'}, Python {platform.python_version()}",
        {
            "twinmem": twinmem.__version__,
            "torch": str(torch.__version__),
            "cuda": cuda,
            "python": platform.python_version(),
        },
    )


def _how_to_get_a_gpu() -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if count := _core.describe_machine()["gpu_count"]:
        return f"Choose a device from cuda:0 to cuda:{count - 1} that no other process has locked."
    if torch.version.cuda is None:
        return "Install a CUDA build of PyTorch, then build twinmem against it."
    if torch.cuda.is_available():
        return f"Install the CUDA Toolkit {torch.version.cuda}, then build twinmem again."
    if visible is not None:
        return f"CUDA_VISIBLE_DEVICES is {visible!r}, which selects no GPU. Correct or unset it."
    return (
        f"If there is a GPU, check that nvidia-smi shows it with a driver for CUDA "
        f"{torch.version.cuda}, and start a container with --gpus all."
    )


def _check_device(device: Device, asked: str) -> Finding:
    if device.name == "emulated":
        finding = Finding("emulated: it computes on the CPU", {"device": device.name})
        return finding if asked == "emulated" else finding.warn(_how_to_get_a_gpu())
    model = torch.cuda.get_device_name(device.torch_device)
    free, total = torch.cuda.mem_get_info(device.torch_device)
    finding = Finding(
        f"{device.name}, {model}, {format_bytes(free)} of {format_bytes(total)} free",
        {"device": device.name, "model": model, "free_bytes": free, "total_bytes": total},
    )
    if total - free > max(total / 10, 1024 * _MIB):
        return finding.warn(
            "Other processes hold a part of it. End them (nvidia-smi lists them), or set "
            f"memory_limit below {format_bytes(free)}."
        )
    return finding


def _check_host_memory(device: Device | None) -> Finding:
    machine = _core.describe_machine()
    usable, total = machine["available_host_bytes"], machine["physical_host_bytes"]
    # A million bf16 weights, with their gradients and their state.
    wide, coded = (
        usable / (4e6 + rule_of(name).state_bytes(torch.bfloat16, 10**6)) / 1e3
        for name in OPTIMIZER_NAMES
    )
    finding = Finding(
        f"{format_bytes(usable)} of {format_bytes(total)} usable: room to train "
        f"{wide:.1f} billion parameters more than the GPU holds, or {coded:.1f} with AdamW8bit",
        {"usable_bytes": usable, "total_bytes": total},
    )
    gpu_bytes = device.total_bytes if device and device.name != "emulated" else 0
    if usable < min(total / 2, max(gpu_bytes, 4096 * _MIB)):
        return finding.warn(
            "Most of the RAM is out of reach. Raise the memory limit of the container or job, "
            "or end other processes."
        )
    return finding


def _check_pinning(link: dict[str, Any]) -> Finding:
    rate = link["pin_bytes_per_second"]
    figures = {"pinned": link["pinned"], "bytes_per_second": rate}
    if not link["pinned"]:
        return Finding("refused, so copies are slow and do not overlap compute", figures).warn(
            "Lift the limit on locked memory: ulimit -l unlimited, or --ulimit memlock=-1 for a "
            "container. WSL allows only a little."
        )
    finding = Finding(f"works, at {_rate(rate)}", figures)
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if rate < _SLOW_PINNING and "[never]" in _words(setting):
        return finding.warn(f"Start-up is faster with huge pages. Write madvise to {setting}.")
    return finding


def _check_link(link: dict[str, Any], emulated: bool) -> Finding:
    figures = {f"{way}_bytes_per_second": link[f"{way}_bytes_per_second"] for way in _WAYS}
    up, down, both = figures.values()
    finding = Finding(
        f"{_rate(up)} to the device, {_rate(down)} to the host, {_rate(both)} each way at once"
        + (" (emulated: copies within RAM)" if emulated else ""),
        figures,
    )
    if not emulated and min(up, down) < _SLOW_LINK:
        return finding.warn(
            "That is less than a full PCIe 3 link. See the link's width and generation in "
            "nvidia-smi -q, and use an x16 slot. Or hide the copies with more tokens a step."
        )
    if not emulated and both < 0.6 * min(up, down):
        return finding.warn(
            "The two directions slow each other down. Run on the GPU's own NUMA node, which "
            "nvidia-smi topo -m shows: numactl --cpunodebind=N --membind=N."
        )
    return finding


def _check_disk(folder: str) -> Finding:
    most = min(256 * _MIB, _core.describe_machine()["available_host_bytes"] // 16)
    disk = _core.measure_disk(os.path.expanduser(folder), most)
    read, write = disk["read_bytes_per_second"], disk["write_bytes_per_second"]
    finding = Finding(
        f"{format_bytes(disk['free_bytes'])} free, reads {_rate(read)}, writes {_rate(write)}"
        + ("" if disk["direct"] else " (through the page cache, so the drive may be slower)"),
        dict(disk),
    )
    if disk["in_ram"]:
        return finding.warn("The folder is in RAM (tmpfs). Choose one on a drive.")
    if min(read, write) < _SLOW_DISK:
        return finding.warn("That is slow for training. Choose a folder on a local NVMe drive.")
    return finding


def _check_cpu() -> Finding:
    threads, cores = _core.cpu_thread_count(), _core.describe_machine()["usable_cores"]
    rate, coded_rate = (_core.measure_cpu_update_rate(rule_of(name)) for name in OPTIMIZER_NAMES)
    simd = _core.simd_level()
    finding = Finding(
        f"{rate / 1e9:.2f} billion parameters/s, or {coded_rate / 1e9:.2f} with AdamW8bit "
        f"({simd}, threads: {threads}, cores: {cores})",
        {
            "parameters_per_second": rate,
            "parameters_per_second_8bit": coded_rate,
            "simd": simd,
            "threads": threads,
            "cores": cores,
        },
    )
    # The update leaves two cores to the loop, and takes no notice of OMP_NUM_THREADS.
    if threads < cores // 2 - 2:
        return finding.warn(
            f"The update keeps to this rank's part of the {cores} cores, by the number of ranks "
            "that the launcher names. If it is alone here, unset LOCAL_WORLD_SIZE or its like."
        )
    return finding


def _check_training(device: Device) -> Finding:
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))
    plain = copy.deepcopy(model).to(device.torch_device)
    batch = torch.randn(16, 64, device=device.torch_device)
    limit = sum(weight.nbytes for weight in model.parameters()) // 2
    with twinmem.manage(model, device=device, model_data_limit=limit) as runtime:
        for _ in range(3):
            for each in (plain, model):
                each(batch).square().mean().backward()
            runtime.end_iteration()
    pairs = zip(model.parameters(), plain.parameters(), strict=True)
    gradients = [(ours.grad, theirs.grad) for ours, theirs in pairs]
    if not all(a is not None and b is not None and a.equal(b.cpu()) for a, b in gradients):
        raise twinmem.Error("a small model's gradients differ from plain PyTorch's")
    return Finding(
        "a small model under a limit gives plain PyTorch's gradients",
        {"evictions": runtime.totals.evictions},
    )


def examine(asked: str, disk: str | None = None) -> dict[str, Finding]:
    """Runs every check that the ones before it leave possible."""
    findings = {"versions": _check_versions()}

    def attempt(name: str, check: Callable[[], Finding], fix: str) -> None:
        try:
            findings[name] = check()
        except RuntimeError as error:
            findings[name] = Finding(str(error).partition("\n")[0], status="error", fix=fix)

    machine = _core.describe_machine()
    device: Device | None = None
    try:
        device = Device("emulated" if asked == "auto" and not machine["gpu_count"] else asked)
        findings["device"] = _check_device(device, asked)
    except RuntimeError as error:
        device = None
        summary = str(error).partition("\n")[0]
        findings["device"] = Finding(summary, status="error", fix=_how_to_get_a_gpu())
    findings["host_memory"] = _check_host_memory(device)

    def measure(device: Device) -> Finding:
        emulated = device.name == "emulated"
        most = min(machine["available_host_bytes"], device.capacity) // 16
        link = _core.measure_link(device, max(min((16 if emulated else 256) * _MIB, most), _MIB))
        if emulated:
            findings["pinning"] = Finding("not needed on the emulated device")
        else:
            findings["pinning"] = _check_pinning(link)
        return _check_link(link, emulated)

    free_memory = "Free some memory on the host and the GPU, and run this again."
    if device is not None:
        opened = device
        attempt("link", lambda: measure(opened), free_memory)
    if disk is not None:
        attempt(
            "disk", lambda: _check_disk(disk), "Name a folder that has room and can be written."
        )
    attempt("cpu_update", _check_cpu, free_memory)
    if device is not None:
        attempt(
            "training",
            lambda: _check_training(opened),
            "Build twinmem again against this PyTorch. If that does not help, report this output.",
        )
    return findings


def _device_name(text: str) -> str:
    kind, colon, number = text.partition(":")
    if text in ("auto", "emulated") or (kind == "cuda" and (not colon or number.isdecimal())):
        return text
    raise argparse.ArgumentTypeError(f"a device is auto, cuda, cuda:N or emulated, not {text!r}")


def _run(arguments: argparse.Namespace) -> int:
    findings = examine(arguments.device, arguments.disk)
    statuses = {finding.status for finding in findings.values()}
    failed = "error" in statuses or (arguments.strict and "warning" in statuses)
    if arguments.json:
        checks = {name: dataclasses.asdict(finding) for name, finding in findings.items()}
        print(json.dumps({"ok": not failed, "checks": checks}, indent=2))
        return int(failed)
    for name, finding in findings.items():
        print(f"{finding.status:<8} {name.replace('_', ' '):<12} {finding.summary}")
        if finding.fix:
            print(textwrap.indent(textwrap.fill(f"Fix: {finding.fix}", 78), " " * 22))
    return int(failed)


def add_command(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check the installation and measure the machine",
        description="Checks the versions, the device, host memory and pinning, measures the link "
        "and the CPU, trains a small model, and gives a fix for whatever is wrong.",
        epilog="The exit code is 1 if a check ends in an error, and 2 for wrong usage.",
    )
    parser.add_argument(
        "--device",
        type=_device_name,
        default="auto",
        metavar="D",
        help="cuda, cuda:N or emulated (default: a GPU if there is one)",
    )
    parser.add_argument("--disk", metavar="FOLDER", help="measure a folder for disk= too")
    parser.add_argument("--strict", action="store_true", help="let a warning fail too")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=_run)
