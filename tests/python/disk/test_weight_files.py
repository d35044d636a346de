"""With a disk, the weights that come by `weights=` are read from their own files."""

import io
import os

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import twinmem
from ranks import on_ranks
from support import (
    DEVICE,
    ON_GPU,
    TORCH_DEVICE,
    assert_same_bits,
    mlp,
    mlp_loss,
    snapshot,
    weight_bytes,
)
from twins import deferred_adamw, steps

LIMITS = {"model_data_limit": "96KiB", "host_limit": "64KiB"}


@pytest.fixture
def path(tmp_path):
    save_file(mlp(24).state_dict(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def loaded(device, path, dtype=torch.float32, **options):
    with torch.device("meta"):
        model = mlp(24).to(dtype).requires_grad_(False)
    options = LIMITS | options
    return model, twinmem.manage(model, None, device, weights=path, disk=path.parent, **options)


def loss(model):
    torch.manual_seed(1)
    return mlp_loss(model).item()


def test_frozen_weights_are_never_written_and_need_no_room(device, path):
    expected = loss(mlp(24).to(TORCH_DEVICE))
    model, rt = loaded(device, path, disk_limit="4KiB")
    with rt:
        for _ in range(4):
            assert loss(model) == expected
            rt.end_iteration()
        assert rt.last_iteration.disk_read_bytes > weight_bytes(model) / 2
        assert rt.totals.disk_written_bytes == 0
    assert_same_bits(snapshot(model), snapshot(mlp(24)))


def test_new_tensors_get_their_values_without_a_write_of_the_others(device, path):
    with torch.device("meta"):
        model = mlp(24).requires_grad_(False).append(torch.nn.Linear(64, 4))
    options = {"weights": path, "init": True, "disk": path.parent}
    with twinmem.manage(model, None, device, **options, **LIMITS) as rt:
        assert rt.totals.disk_written_bytes <= weight_bytes(model[24])
        assert_same_bits(snapshot(model[:24]), snapshot(mlp(24)))
        assert model[24].weight.isfinite().all()


def test_weights_that_train_leave_their_file_as_it_is(device, path):
    before, plain = path.read_bytes(), mlp(24).to(TORCH_DEVICE).requires_grad_(False)
    model, rt = loaded(device, path, host_limit="128KiB")
    with rt:
        for each in (plain, model):
            optimizer = deferred_adamw(each[::3].requires_grad_(True))
            if each is model:
                rt.manage_optimizer(optimizer)
            torch.manual_seed(1)
            steps(each, optimizer, 3)
        assert_same_bits(snapshot(model), snapshot(plain))
    assert path.read_bytes() == before


def test_weights_of_another_dtype_are_converted_and_spilled(device, path):
    model, rt = loaded(device, path, torch.bfloat16)
    with rt:
        assert rt.totals.disk_written_bytes > 0
        assert_same_bits(snapshot(model), snapshot(mlp(24).bfloat16()))


def test_converted_weights_without_room_are_refused_with_the_room_that_will_do(device, path):
    with pytest.raises(twinmem.DiskError, match="The disk needs at least") as raised:
        loaded(device, path, torch.float64, disk_limit="4KiB")
    least = int(str(raised.value).split()[-2])
    model, rt = loaded(device, path, torch.float64, disk_limit=least)
    with rt:
        assert_same_bits(snapshot(model), snapshot(mlp(24).double()))


def test_a_load_writes_only_the_frozen_weights_that_differ(device, path):
    model, rt = loaded(device, path, disk_limit="64KiB")
    with rt:
        rt.save(path.parent / "checkpoint")
        rt.load(path.parent / "checkpoint")
        assert rt.totals.disk_written_bytes == 0
        other = mlp(24).requires_grad_(False)
        other[20][0].weight[-1, -1] += 1
        save_file(other.state_dict(), path.parent / "other.safetensors")
        rt.load(path.parent / "other.safetensors")
        assert_same_bits(snapshot(model), snapshot(other))


def sharded(group, path, by_fsdp, dtype=torch.float32, **options):
    with torch.device("meta"):
        model = mlp(24).to(dtype).requires_grad_(False)
    if by_fsdp:
        for module in (*model, model):
            fully_shard(module, mesh=DeviceMesh.from_group(group, TORCH_DEVICE.type))
    else:
        options |= {"process_group": group, "sharding": twinmem.Sharding(chunk_size="17KiB")}
    options |= {"model_data_limit": "64KiB", "host_limit": "64KiB"}
    return model, twinmem.manage(model, None, DEVICE, weights=path, disk=path.parent, **options)


def reads_shares(group, path, by_fsdp):
    expected = loss(mlp(24).to(TORCH_DEVICE))
    model, rt = sharded(group, path, by_fsdp, disk_limit="32KiB")
    with rt:
        for _ in range(3):
            assert loss(model) == expected
            rt.end_iteration()
        assert rt.last_iteration.disk_read_bytes > 0
        assert rt.totals.disk_written_bytes == 0
    with pytest.raises(twinmem.DiskError, match="The disk needs at least"):
        sharded(group, path, by_fsdp, torch.float64, disk_limit="4KiB")


@pytest.mark.parametrize("by_fsdp", [False, True])
def test_frozen_shares_are_read_from_the_files_too(path, by_fsdp):
    on_ranks(2 if ON_GPU else 3, reads_shares, path, by_fsdp)


@pytest.mark.parametrize("how", ["removed", "replaced", "touched"])
def test_some_changes_of_the_file_are_harmless(device, path, how):
    model, rt = loaded(device, path)
    with rt:
        expected = loss(model)
        if how == "touched":
            os.utime(path, (0, 0))
        else:
            path.unlink()
        if how == "replaced":
            path.write_bytes(b"other")
        assert loss(model) == expected


@pytest.mark.parametrize("read_before", [False, True])
@pytest.mark.parametrize("how", ["overwritten", "cut short"])
def test_other_changes_are_a_named_error(device, path, how, read_before):
    before, status = path.read_bytes(), path.stat()
    expected = loss(mlp(24).to(TORCH_DEVICE))
    model, rt = loaded(device, path)
    with rt:
        if read_before:
            loss(model)
        weights = model.state_dict()
        path.write_bytes(bytes(len(before)) if how == "overwritten" else before[:100])
        os.utime(path, (1, 1))
        for read in (lambda: loss(model), lambda: torch.save(weights, io.BytesIO())):
            with pytest.raises(twinmem.DiskError, match=r"model\.safetensors has changed"):
                read()
        path.write_bytes(before)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert loss(model) == expected


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    os.utime(path, (1, 1))


def assert_right_or_on_meta(model):
    kept = {name: weight for name, weight in model.state_dict().items() if not weight.is_meta}
    assert 0 < len(kept) < len(model.state_dict())
    assert_same_bits(kept, {name: mlp(24).state_dict()[name] for name in kept})


def test_close_works_after_the_file_is_overwritten(device, path, capfd):
    model, rt = loaded(device, path)
    loss(model)
    overwrite(path)
    rt.close()
    assert rt.closed
    assert "on the meta device, without values" in capfd.readouterr().err
    assert_right_or_on_meta(model)


def closes_shares(group, path):
    model, rt = sharded(group, path, by_fsdp=False)
    loss(model)
    rt.barrier()
    overwrite(path)
    rt.barrier()
    rt.close()
    assert_right_or_on_meta(model)


def test_ranks_close_together_after_the_file_is_overwritten(path):
    on_ranks(2, closes_shares, path)


def test_a_load_repairs_a_run_whose_file_is_overwritten(device, path):
    model, rt = loaded(device, path)
    with rt:
        expected = loss(model)
        rt.save(path.parent / "checkpoint")
        overwrite(path)
        rt.load(path.parent / "checkpoint")
        assert loss(model) == expected
    assert_same_bits(snapshot(model), snapshot(mlp(24)))
