"""`manage` and an unchanged loop, beside plain PyTorch."""

import functools
import gc

import pytest
import torch

import twinmem
from support import (
    TORCH_DEVICE,
    WIDTH,
    assert_same_bits,
    llama,
    llama_loss,
    mlp,
    mlp_loss,
    snapshot,
    train,
    weight_bytes,
)

MATRIX_BYTES = WIDTH * WIDTH * 4
MODELS = {"mlp": (mlp, mlp_loss), "llama": (llama, llama_loss)}
OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "foreach": functools.partial(torch.optim.AdamW, foreach=True),
    "fused": functools.partial(torch.optim.AdamW, fused=True),
    "sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
}


def plain_result(model_name="mlp", optimizer_name="adamw"):
    make, loss_of = MODELS[model_name]
    model = make().to(TORCH_DEVICE)
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())
    train(model, optimizer, loss_of)
    return snapshot(model, optimizer)


def managed_mlp(device, **options):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    return model, optimizer, twinmem.manage(model, optimizer, device, **options)


@pytest.mark.parametrize("name", MODELS)
def test_plain_equals_plain(name):
    assert_same_bits(plain_result(name), plain_result(name))


@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
@pytest.mark.parametrize("model_name", MODELS)
def test_any_limit_holds_and_gives_the_same_bits(device, model_name, optimizer_name):
    expected = plain_result(model_name, optimizer_name)
    make, loss_of = MODELS[model_name]
    volumes = []
    for policy, share in [("cpu", 1), ("auto", 0.55), ("auto", 1.2), ("auto", 2.5)]:
        model = make()
        optimizer = OPTIMIZERS[optimizer_name](model.parameters())
        limit = int(share * weight_bytes(model))
        with twinmem.manage(model, optimizer, device, model_data_limit=limit, policy=policy) as rt:
            train(model, optimizer, loss_of)
            assert_same_bits(snapshot(model, optimizer), expected)
            assert rt.totals.peak_model_bytes <= limit
            volumes.append(rt.history[-1].move_volume)
    assert volumes[1] > volumes[2] > volumes[3] > 0


@pytest.mark.emulated
@pytest.mark.parametrize("share", [0.4, 0.6, 0.8])
def test_the_memory_limit_holds_with_activations(device, share):
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters())
    limit = int(share * 4 * weight_bytes(model))
    with twinmem.manage(model, optimizer, device, memory_limit=limit) as rt:
        monitor = twinmem.SyncMemoryMonitor(device)
        monitor.start()
        train(model, optimizer, llama_loss)
        assert 0.8 * limit < monitor.finish() <= limit
        assert rt.totals.peak_model_bytes < rt.totals.peak_device_bytes <= limit
        assert_same_bits(snapshot(model, optimizer), plain_result("llama"))


@pytest.mark.gpu
def test_the_memory_limit_caps_the_cuda_allocator(device):
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 384 * 2**20
    results = []
    for managed in (True, False):
        model = mlp(layers=16, width=2048)
        optimizer = torch.optim.AdamW((model if managed else model.to(TORCH_DEVICE)).parameters())
        if managed:
            torch.cuda.reset_peak_memory_stats()
            with twinmem.manage(model, optimizer, device, memory_limit=limit):
                train(model, optimizer, mlp_loss)
                assert torch.cuda.max_memory_allocated() <= limit
                # PyTorch checks a request against the cap before it rounds up to its 20 MiB pages.
                assert torch.cuda.max_memory_reserved() < limit + 20 * 2**20
        else:
            train(model, optimizer, mlp_loss)
        results.append(snapshot(model, optimizer))
    assert_same_bits(*results)


def test_nothing_moves_when_all_fits(device):
    model, optimizer, rt = managed_mlp(device)
    with rt:
        train(model, optimizer, mlp_loss)
        assert [stats.move_volume for stats in rt.history] == [weight_bytes(model), 0, 0, 0]
        assert rt.totals.evictions == rt.model_bytes("host") == 0
        assert rt.model_bytes("device") == 4 * weight_bytes(model)
        assert rt.last_iteration.stall_seconds == 0


def test_frozen_weights_are_dropped_and_never_copied_back(device):
    model = mlp().requires_grad_(False)
    with twinmem.manage(model, device=device, model_data_limit=3 * MATRIX_BYTES) as rt:
        for _ in range(4):
            mlp_loss(model)
            volume = rt.cpu_gpu_move_volume
            rt.end_iteration()
        assert rt.totals.d2h_bytes == 0
        assert rt.last_iteration.h2d_bytes == volume >= 5 * MATRIX_BYTES


def test_the_statistics_add_up(device):
    model, optimizer, rt = managed_mlp(device, model_data_limit=6 * MATRIX_BYTES)
    with rt:
        assert rt.warmup
        assert rt.last_iteration is None
        train(model, optimizer, mlp_loss, steps=5)
    assert [stats.iteration for stats in rt.history] == [0, 1, 2, 3, 4]
    assert [rt.history[0].steady, rt.history[-1].steady] == [False, True]
    for stats in rt.history:
        assert sum(stats.h2d_bytes_by_kind.values()) == stats.h2d_bytes
        assert sum(stats.d2h_bytes_by_kind.values()) == stats.d2h_bytes
        assert stats.move_volume == stats.h2d_bytes + stats.d2h_bytes
    moved = {kind for kind, size in rt.last_iteration.d2h_bytes_by_kind.items() if size}
    assert moved == {"weight", "gradient", "optimizer_state"}
    assert rt.totals.move_volume >= sum(stats.move_volume for stats in rt.history)
    assert rt.totals.peak_host_bytes >= 4 * weight_bytes(model) - 6 * MATRIX_BYTES


@pytest.mark.emulated
def test_waiting_for_a_slow_link_counts_as_a_stall():
    device = twinmem.Device("emulated", bytes_per_second=MATRIX_BYTES / 0.01)
    model = mlp()
    with twinmem.manage(model, device=device, policy="cpu") as rt, torch.no_grad():
        mlp_loss(model)
        rt.end_iteration()
        assert rt.totals.stall_seconds == rt.last_iteration.stall_seconds > 0


def test_small_tensors_move_in_chunks(device):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.LayerNorm(128) for _ in range(200)))
    inputs = torch.randn(2, 128).to(TORCH_DEVICE)
    with twinmem.manage(model, device=device, model_data_limit="96KiB") as rt, torch.no_grad():
        outputs = []
        for _ in range(4):
            outputs.append(model(inputs))
            rt.end_iteration()
        assert torch.equal(outputs[0], outputs[-1])
        assert 0 < rt.last_iteration.evictions < rt.history[0].evictions / 8
        assert {weight.untyped_storage().nbytes() for weight in model.parameters()} == {512}


def test_the_model_keeps_its_class_parameters_and_ties(device):
    model = llama()
    kind, weights = type(model), list(model.parameters())
    with twinmem.manage(model, device=device, model_data_limit="200KB") as rt:
        assert type(model) is kind
        assert all(a is b for a, b in zip(model.parameters(), weights, strict=True))
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert {weight.device for weight in weights} == {rt.device}


@pytest.mark.emulated
def test_close_gives_everything_back_and_training_goes_on(device):
    model, optimizer, rt = managed_mlp(device, memory_limit="200KB")
    train(model, optimizer, mlp_loss, steps=2)
    rt.close()
    rt.close()
    assert rt.closed
    # Step counts are CPU scalars, which the emulated device takes for its own.
    assert device.allocated_bytes == sum(state["step"].nbytes for state in optimizer.state.values())
    assert device.capacity == device.total_bytes
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert "step" not in vars(optimizer)
    with pytest.raises(twinmem.StateError, match="closed"):
        rt.end_iteration()

    plain = mlp()
    plain_optimizer = torch.optim.AdamW(plain.parameters())
    train(plain, plain_optimizer, mlp_loss, steps=2)
    for pair in ((model, optimizer), (plain, plain_optimizer)):
        train(*pair, mlp_loss, steps=2, seed=2)
    assert_same_bits(snapshot(model, optimizer), snapshot(plain, plain_optimizer))


def test_a_closed_model_can_be_managed_again(device):
    model, optimizer, rt = managed_mlp(device, model_data_limit=6 * MATRIX_BYTES)
    with rt:
        train(model, optimizer, mlp_loss, steps=2)
    assert {weight.device.type for weight in model.parameters()} == {"cpu"}
    with twinmem.manage(model, optimizer, device, model_data_limit=9 * MATRIX_BYTES):
        train(model, optimizer, mlp_loss, steps=2, seed=2)

    plain = mlp().to(TORCH_DEVICE)
    plain_optimizer = torch.optim.AdamW(plain.parameters())
    for seed in (1, 2):
        train(plain, plain_optimizer, mlp_loss, steps=2, seed=seed)
    assert_same_bits(snapshot(model, optimizer), snapshot(plain, plain_optimizer))


INVALID, NO_ROOM = twinmem.InvalidArgumentError, twinmem.OutOfMemoryError


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model_data_limit": "8KiB"}, NO_ROOM, r"is 8\.00 KiB.*needs 16\.00 KiB.*0\.0\.weight"),
        ({"model_data_limit": "20KiB"}, NO_ROOM, r"is 20\.00 KiB.*optimizer needs 32\.00 KiB"),
        ({"memory_limit": "8KiB"}, NO_ROOM, r"is 8\.00 KiB.*at least 16384 bytes"),
        ({"memory_limit": 1.5}, INVALID, r"memory_limit.*1\.5.*\(0, 1\]"),
        ({"memory_limit": 0}, INVALID, "memory_limit.*above zero"),
        ({"host_limit": "150%"}, INVALID, r"host_limit.*150%.*\(0, 100\]"),
        ({"memory_limit": "a lot"}, INVALID, 'memory_limit.*"a lot".*like 24GiB'),
        ({"model_data_limit": "1,5GiB"}, INVALID, "model_data_limit.*comma"),
        ({"memory_limit": True}, INVALID, "memory_limit.*True"),
        ({"policy": "fastest"}, INVALID, "fastest.*auto"),
        ({"device": "tpu"}, INVALID, "tpu.*emulated"),
        (
            {"model_data_limit": "64KiB", "host_limit": "32KiB"},
            twinmem.HostMemoryError,
            r"134\.00 KiB.*64\.00 KiB.*32\.00 KiB",
        ),
        (
            {"model_data_limit": "64KiB", "host_limit": "256KiB"},
            twinmem.HostMemoryError,
            r"536\.00 KiB.*64\.00 KiB.*256\.00 KiB",
        ),
    ],
)
def test_bad_input_is_named_and_changes_nothing(device, options, error, message):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    before, capacity = snapshot(model), device.capacity
    with pytest.raises(error, match=message):
        twinmem.manage(model, optimizer, **({"device": device} | options))
    assert device.capacity == capacity
    assert {weight.device.type for weight in model.parameters()} == {"cpu"}
    assert_same_bits(snapshot(model), before)
    train(model.to(TORCH_DEVICE), optimizer, mlp_loss)
    assert_same_bits(snapshot(model, optimizer), plain_result())


def test_a_model_larger_than_the_machine_is_refused_before_training(device):
    # Expanded tensors take no memory, but their gradients would take 4 TiB.
    giants = [torch.zeros(1).expand(2**28).requires_grad_() for _ in range(2**12)]
    with pytest.raises(twinmem.HostMemoryError, match=r"4\.00 TiB.*available RAM"):
        twinmem.manage(mlp(), torch.optim.SGD(giants), device)


def test_a_pack_has_few_members_however_many_small_tensors_there_are(device):
    model = torch.nn.ParameterList(torch.zeros(4) for _ in range(200))
    model.extend(torch.zeros(2**18) for _ in range(4))
    with twinmem.manage(model, device=device, model_data_limit="3MiB") as rt, torch.no_grad():
        for _ in range(2):
            for weight in model:
                weight.sum()
            rt.end_iteration()
        packs = [len(tensor.members) for tensor in rt.trace.tensors if tensor.members]
    assert packs == [64, 64, 64, 8]
