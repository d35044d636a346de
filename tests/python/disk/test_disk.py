"""Training with a disk below the host: the same bits, within the limits, and planned."""

import contextlib
import copy
import ctypes
import gc
import io
import pickle

import pytest
import safetensors.torch
import torch

import twinmem
from ranks import on_ranks
from support import (
    DEVICE,
    ON_GPU,
    TORCH_DEVICE,
    assert_same_bits,
    llama,
    llama_loss,
    mlp,
    mlp_loss,
    snapshot,
    weight_bytes,
)
from twinmem import StatefulTensor, StatefulTensorManager, TensorState
from twins import EvictAll, adamw, deferred_adamw, plain_outcome, sgd, steps, stressed

MATRIX = 4 * 64 * 64
LIMITS = {"model_data_limit": 6 * MATRIX, "host_limit": 8 * MATRIX}


def deep():
    return mlp(24)


def train(model, optimizer, _runtime=None):
    steps(model, optimizer, 4)


def trained(device, folder, optimizer=adamw, **options):
    model = deep()
    stepper = optimizer(model)
    runtime = twinmem.manage(model, stepper, device, disk=folder, **LIMITS | options)
    torch.manual_seed(1)
    train(model, stepper)
    return model, stepper, runtime


@pytest.mark.parametrize(
    ("optimizer", "policy"),
    [
        (adamw, "auto"),
        (sgd, "gemini"),
        (deferred_adamw, "lru"),
        (lambda model: twinmem.optim.AdamW8bit(model.parameters()), "auto"),
        (lambda model: twinmem.optim.AdamW(model.parameters(), cpu_share=0.5), "auto"),
    ],
)
def test_most_of_the_model_data_on_the_disk_gives_the_same_bits(
    device, tmp_path, optimizer, policy
):
    expected = plain_outcome(train, deep, optimizer)
    model, stepper, rt = trained(device, tmp_path, optimizer, policy=policy)
    with rt:
        assert rt.last_iteration.disk_read_bytes > weight_bytes(model)
        assert rt.last_iteration.disk_written_bytes > weight_bytes(model)
        assert rt.totals.peak_disk_bytes > rt.model_bytes("host") / 2
        assert_same_bits(snapshot(model, stepper), expected)
        assert rt.totals.peak_host_bytes <= LIMITS["host_limit"]
    assert_same_bits(snapshot(model, stepper), expected)


class LoadsCopies(torch.optim.AdamW):
    def load_state_dict(self, saved):
        for key, weight in enumerate(self.param_groups[0]["params"]):
            self.state[weight] = copy.deepcopy(saved["state"][key])


def test_state_that_was_deep_copied_can_go_to_the_disk(device, tmp_path):
    plain, model = deep().to(TORCH_DEVICE), deep()
    train(plain, plain_optimizer := LoadsCopies(plain.parameters()))
    model.load_state_dict(plain.state_dict())
    optimizer = LoadsCopies(model.parameters())
    with twinmem.manage(model, optimizer, device, disk=tmp_path, **LIMITS):
        optimizer.load_state_dict(plain_optimizer.state_dict())
        for pair in ((plain, plain_optimizer), (model, optimizer)):
            torch.manual_seed(2)
            train(*pair)
        assert_same_bits(snapshot(model, optimizer), snapshot(plain, plain_optimizer))


def test_state_that_is_updated_in_slices_comes_from_the_disk(device, tmp_path):
    expected = plain_outcome(train, deep, deferred_adamw)
    model, stepper, rt = trained(device, tmp_path, deferred_adamw, model_data_limit=3 * MATRIX)
    with rt:
        assert any("staging" in each.name for each in rt.trace.tensors)
        assert_same_bits(snapshot(model, stepper), expected)


def test_activations_go_to_the_disk_too(device, tmp_path):
    plain, model = mlp().to(TORCH_DEVICE), mlp()
    options = {"policy": EvictAll(), "host_limit": 16 * MATRIX, "disk": tmp_path}
    with stressed(twinmem.manage(model, None, device, **options)) as rt:
        for each in (plain, model):
            torch.manual_seed(1)
            mlp_loss(each, rows=256).backward()
        assert rt.totals.peak_disk_bytes > 2 * weight_bytes(model)
        assert_same_bits(snapshot(model), snapshot(plain))


def test_a_host_that_suffices_leaves_the_disk_alone(device, tmp_path):
    _, _, rt = trained(device, tmp_path, host_limit="4MiB")
    with rt:
        assert rt.totals.evictions > 0
        assert (rt.totals.disk_read_bytes, rt.totals.disk_written_bytes) == (0, 0)
        assert rt.report().to_dict()["disk"] is None


def test_the_trace_keeps_what_fits_in_ram_and_reads_the_rest_ahead(device, tmp_path):
    model = mlp(48).requires_grad_(False)
    limits = {"model_data_limit": 4 * MATRIX, "host_limit": 24 * MATRIX}
    with twinmem.manage(model, None, device, policy="lru", disk=tmp_path, **limits) as rt:
        for _ in range(3):
            mlp_loss(model)
            rt.end_iteration()
        # Without the trace, a loop over more than the RAM holds would read all of it each time.
        assert 0 < rt.last_iteration.disk_read_bytes < weight_bytes(model) * 2 / 3
        # "lru" fetches only on demand. So a read that is ordered now is for a later use.
        read_early = 0
        for weight in model.parameters():
            before = rt.totals
            weight.sum()
            read_early += rt.totals.disk_read_bytes - before.disk_read_bytes > weight.nbytes
        assert read_early > 0


def test_every_way_to_save_stays_within_the_host_limit(device, tmp_path):
    model, stepper, rt = trained(device, tmp_path)
    expected = plain_outcome(train, deep)
    expected = {name: expected[name] for name in model.state_dict()}
    with rt:
        torch.save(model.state_dict(), file := io.BytesIO())
        safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
        rt.save(tmp_path / "checkpoint")
        for saved in (
            torch.load(io.BytesIO(file.getvalue())),
            safetensors.torch.load_file(tmp_path / "model.safetensors"),
            pickle.loads(pickle.dumps(model.state_dict())),
            copy.deepcopy(model.state_dict()),
        ):
            assert_same_bits({name: each.cpu() for name, each in saved.items()}, expected)
        train(model, stepper)
        rt.load(tmp_path / "checkpoint")
        assert_same_bits({name: each.cpu() for name, each in model.state_dict().items()}, expected)
        assert rt.totals.peak_host_bytes <= LIMITS["host_limit"]
    assert "copy_" not in vars(torch.UntypedStorage)


def test_save_pretrained_reads_the_disk(device, tmp_path):
    plain, model = llama().to(TORCH_DEVICE), llama()
    limits = {"model_data_limit": weight_bytes(model) // 3, "host_limit": "128KiB"}
    with twinmem.manage(model, None, device, disk=tmp_path, **limits) as rt:
        llama_loss(model).backward()
        model.save_pretrained(tmp_path / "saved", max_shard_size="200KB")
        assert rt.totals.disk_read_bytes > 0
        assert rt.totals.peak_host_bytes <= 128 * 1024
    assert_same_bits(snapshot(type(model).from_pretrained(tmp_path / "saved")), snapshot(plain))


def test_a_write_to_a_whole_storage_reaches_a_tensor_on_the_disk(device, tmp_path):
    model, _, rt = trained(device, tmp_path)
    with rt:
        for weight in model.parameters():
            weight.untyped_storage().copy_(torch.full(weight.shape, 3.0).untyped_storage())
        assert all(weight.eq(3).all() for weight in model.parameters())


def test_a_state_dict_outlives_a_runtime_that_was_never_closed(device, tmp_path):
    model = deep()
    rt = twinmem.manage(model, None, device, disk=tmp_path, **LIMITS)
    assert rt.totals.disk_written_bytes > 0
    kept = model.state_dict()
    del model, rt
    gc.collect()
    doubled = {name: each.mul_(2).cpu() for name, each in kept.items()}
    assert_same_bits(doubled, {name: 2 * each for name, each in snapshot(deep()).items()})


def test_stateful_tensors_go_to_the_disk(device, tmp_path):
    manager = StatefulTensorManager(
        device, model_data_limit=2 * MATRIX, host_limit=2 * MATRIX, disk=tmp_path
    )
    tensors = [StatefulTensor(torch.full((64, 64), float(i))) for i in range(12)]
    for tensor in tensors:
        manager.register(tensor)
    payloads = []
    for _ in range(3):
        for tensor in tensors:
            tensor.trans_state(TensorState.COMPUTE)
            manager.adjust_layout()
            payloads.append(tensor.payload.add_(1))
            tensor.trans_state(TensorState.HOLD)
        manager.end_iteration()
    assert manager.last_iteration.disk_read_bytes >= 8 * MATRIX
    with pytest.raises(RuntimeError, match="this payload is on the disk"):
        [payload.sum() for payload in payloads]
    for tensor in tensors:
        tensor.payload.add_(1)
    for tensor in tensors:
        manager.unregister(tensor)
    assert [tensor.payload.unique().item() for tensor in tensors] == [i + 4 for i in range(12)]
    assert manager.totals.peak_host_bytes <= 2 * MATRIX


def sharded(group, folder):
    results = []
    for options in ({}, {"disk": folder, **LIMITS}):
        model = deep()
        optimizer = adamw(model)
        sharding = twinmem.Sharding(chunk_size=MATRIX)
        with twinmem.manage(
            model, optimizer, DEVICE, process_group=group, sharding=sharding, **options
        ) as rt:
            torch.manual_seed(group.rank())
            train(model, optimizer)
            rt.save(folder / "checkpoint")
        assert (rt.totals.disk_read_bytes > 0) == bool(options)
        results.append(snapshot(model, optimizer))
    assert_same_bits(*results)


def test_ranks_share_one_folder(tmp_path):
    on_ranks(2, sharded, tmp_path)


def test_the_report_gives_the_rate_and_the_wear(device, tmp_path):
    _, _, rt = trained(device, tmp_path)
    with rt:
        report, last = rt.report(), rt.last_iteration
    disk = report.to_dict()["disk"]
    assert disk["written_bytes"] == last.disk_written_bytes == last.to_dict()["disk_written_bytes"]
    moved = last.disk_read_bytes + last.disk_written_bytes
    assert disk["bytes_per_second"] == moved / last.disk_busy_seconds
    step = max(report.to_dict()["step_seconds"], last.disk_busy_seconds)
    assert disk["written_bytes_per_day"] == pytest.approx(last.disk_written_bytes * 86400 / step)
    report.save_html(tmp_path / "report.html")
    assert "written in a day" in str(report)
    assert "written in a day" in (tmp_path / "report.html").read_text()


def anonymous_bytes():
    """Without what malloc keeps of the memory that the emulated device has freed."""
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("RssAnon"))


@pytest.mark.skipif(ON_GPU, reason="CUDA's libraries take memory as they are first used")
def test_the_process_stays_within_the_limits_and_a_constant(device, tmp_path):
    with torch.device("meta"):
        model = mlp(48, 1024)
    trained(device, tmp_path)[2].close()  # The first use imports parts of PyTorch.
    start, levels = anonymous_bytes(), []
    for block in model[::8]:
        block.register_forward_hook(lambda *_: levels.append(anonymous_bytes()))
    limits = {"model_data_limit": "12MiB", "host_limit": "12MiB"}
    rt = twinmem.manage(model, None, device, init=True, disk=tmp_path, **limits)
    with rt, torch.no_grad():
        mlp_loss(model)
        torch.save(model.state_dict(), tmp_path / "model.pt")
        levels.append(anonymous_bytes())
    # The emulated device is RAM too. The disk's threads take 17 MiB, and the program a little.
    assert max(levels) - start < (12 + 12 + 17 + 15) * 2**20 < weight_bytes(model) / 2


@pytest.mark.emulated
@pytest.mark.parametrize(("host_matrices", "policy"), [(8, "gemini"), (10, "auto"), (16, "auto")])
def test_state_with_views_stays_in_ram_and_a_full_host_loses_nothing(
    device, tmp_path, host_matrices, policy
):
    model = mlp(8)
    steps(model, optimizer := adamw(model), 1)
    optimizer.zero_grad()
    moments = [each[key] for each in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    views = [moment.view(-1) for moment in moments]
    limits = {"model_data_limit": 12 * MATRIX, "host_limit": host_matrices * MATRIX}
    with twinmem.manage(model, optimizer, device, policy=policy, disk=tmp_path, **limits):
        for _ in range(4):
            with contextlib.suppress(twinmem.HostMemoryError):
                steps(model, optimizer, 1)
    assert all(each.isfinite().all() for each in snapshot(model, optimizer).values())
    assert all(moment.view(-1).equal(view) for moment, view in zip(moments, views, strict=True))
