"""A disk that is too small, full or damaged, and what is left in its folder."""

import contextlib
import gc
import os
import re
import resource
import stat
import tempfile
from pathlib import Path

import pytest
import torch

import twinmem
from support import assert_same_bits, mlp, mlp_loss, snapshot
from twins import adamw, plain_outcome, steps

LIMITS = {"model_data_limit": "96KiB", "host_limit": "64KiB"}


def spill_files(folder):
    """This process's open files in `folder`."""
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return [link for link in links if os.readlink(link).startswith(str(folder.resolve()))]


@contextlib.contextmanager
def files_of_at_most(size):
    former = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, former[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, former)


def test_bad_options_are_refused(device, tmp_path):
    (tmp_path / "file").touch()
    for options, message in (
        ({"disk": tmp_path / "missing"}, "missing.*No such file"),
        ({"disk": tmp_path / "file"}, "Not a directory"),
        ({"disk": ""}, "must be a folder"),
        ({"disk": True}, "must be the path of a folder, not True"),
        ({"disk_limit": "1GiB"}, "disk_limit needs a folder"),
        ({"disk": tmp_path, "disk_limit": "much"}, "much"),
    ):
        with pytest.raises(twinmem.InvalidArgumentError, match=message):
            twinmem.manage(mlp(), None, device, **options)


def test_a_host_that_is_too_small_names_the_disk(device):
    with pytest.raises(twinmem.HostMemoryError, match="disk="):
        twinmem.manage(mlp(24), None, device, **LIMITS)


def test_the_host_must_hold_the_largest_tensor(device, tmp_path):
    with pytest.raises(twinmem.HostMemoryError, match="at least 16384 bytes"):
        twinmem.manage(mlp(24), None, device, None, "96KiB", "8KiB", disk=tmp_path)


def test_too_little_room_is_refused_at_once_with_a_figure_that_suffices(device, tmp_path):
    model = mlp(24)
    optimizer = adamw(model)
    with pytest.raises(twinmem.DiskError, match="disk_limit") as refusal:
        twinmem.manage(model, optimizer, device, disk=tmp_path, disk_limit="1MiB", **LIMITS)
    assert_same_bits(snapshot(model), snapshot(mlp(24)))
    needed = int(re.search(r"at least (\d+) bytes", str(refusal.value))[1])
    with twinmem.manage(model, optimizer, device, disk=tmp_path, disk_limit=needed, **LIMITS) as rt:
        steps(model, optimizer, 3)
        assert 2**20 < rt.totals.peak_disk_bytes <= needed


def test_a_full_disk_loses_nothing(device, tmp_path):
    def run(model, optimizer, _runtime=None):
        steps(model, optimizer, 2)

    expected = plain_outcome(run, lambda: mlp(24))
    model = mlp(24)
    optimizer = adamw(model)
    with twinmem.manage(model, optimizer, device, disk=tmp_path, **LIMITS):
        (spill,) = spill_files(tmp_path)
        with files_of_at_most(spill.stat().st_size):
            with pytest.raises(twinmem.DiskError, match="cannot write to the spill file in"):
                mlp_loss(model).backward()
            optimizer.zero_grad()
            assert_same_bits(snapshot(model), snapshot(mlp(24)))
        torch.manual_seed(1)
        run(model, optimizer)
        assert_same_bits(snapshot(model, optimizer), expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda data: data[::-1], "differs from"), (lambda data: b"", "ends too soon")],
)
def test_data_that_comes_back_is_verified(device, tmp_path, damage, message):
    model = mlp(24)
    with twinmem.manage(model, None, device, disk=tmp_path, **LIMITS) as rt, torch.no_grad():
        # After these, every weight has been written, and none will be again.
        for _ in range(2):
            mlp_loss(model)
        (spill,) = spill_files(tmp_path)
        good = spill.read_bytes()
        spill.write_bytes(damage(good))
        for read in (lambda: mlp_loss(model), lambda: rt.save(tmp_path / "checkpoint")):
            with pytest.raises(twinmem.DiskError, match=message):
                read()
        spill.write_bytes(good)
        assert_same_bits(snapshot(model), snapshot(mlp(24)))


def test_spill_files_are_private_and_have_no_name_that_a_kill_could_leave(device, tmp_path):
    models = mlp(24), mlp(24)
    runtimes = [twinmem.manage(each, None, device, disk=tmp_path, **LIMITS) for each in models]
    found = [each.stat() for each in spill_files(tmp_path)]
    assert len({each.st_ino for each in found}) == 2
    assert all(stat.S_IMODE(each.st_mode) == 0o600 and each.st_size > 0 for each in found)
    assert not list(tmp_path.iterdir())
    for runtime in runtimes:
        runtime.close()
    gc.collect()
    assert not spill_files(tmp_path)


@pytest.mark.parametrize("parent", [None, "/dev/shm"])
def test_only_a_folder_in_ram_gets_a_warning(device, capfd, parent):
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        above = [mount for mount in mounts if Path(folder).resolve().is_relative_to(mount[1])]
        twinmem.manage(mlp(), None, device, disk=folder).close()
    home = max(reversed(above), key=lambda mount: len(mount[1]))
    assert ("is in RAM" in capfd.readouterr().err) == (home[2] == "tmpfs")
