"""Updates that are put off must be invisible, whatever reads or writes a tensor in the meantime."""

import copy
import gc
import io

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import twinmem
from support import (
    TORCH_DEVICE,
    assert_same_bits,
    llama,
    llama_loss,
    mlp,
    mlp_loss,
    snapshot,
    weight_bytes,
)
from twinmem.optim import AdamW

SHARES = [0.0, 0.5, 1.0]


def train(model, optimizer, steps, loss_of=mlp_loss, backward_calls=(1,)):
    torch.manual_seed(1)
    for step in range(steps):
        for _ in range(backward_calls[step % len(backward_calls)]):
            loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()


def trained(device=None, steps=3, cpu_share=0.0, width=64, **limits):
    """With a device, the last step's updates have not run yet."""
    model = mlp(width=width).to(TORCH_DEVICE, torch.bfloat16)
    runtime = device and twinmem.manage(model, device=device, **limits)
    optimizer = AdamW(model.parameters(), lr=0.01, max_grad_norm=0.1, cpu_share=cpu_share)
    train(model, optimizer, steps)
    return model, optimizer, runtime


@pytest.mark.emulated
def test_the_cpu_share_starts_at_once_settles_and_changes_no_bit():
    def wide(cpu_share):
        model = mlp(layers=10, width=1024).bfloat16()
        return model, AdamW(model.parameters(), max_grad_norm=0.1, cpu_share=cpu_share)

    model, optimizer = wide("auto")
    slow_link = twinmem.Device("emulated", bytes_per_second=4e8)
    shares = []
    with twinmem.manage(model, optimizer, slow_link, model_data_limit="64MB"):
        while len(shares) < 8 or (optimizer._core.tuning and len(shares) < 40):
            train(model, optimizer, 1)
            shares.append(optimizer.cpu_share)
        assert not optimizer._core.tuning
    assert shares[0] > 0

    plain = wide(0)
    for _ in shares:
        train(*plain, 1)
    assert_same_bits(snapshot(model, optimizer), snapshot(*plain))


@pytest.mark.parametrize("backward_calls", [(1,), (1, 3, 2, 5)])
def test_a_llama_gets_the_same_bits_at_every_limit(device, backward_calls):
    def result(limits, cpu_share):
        model = llama().to(TORCH_DEVICE, torch.bfloat16)
        model.gradient_checkpointing_enable()
        optimizer = AdamW(model.parameters(), max_grad_norm=0.5, cpu_share=cpu_share)
        if limits is None:
            train(model, optimizer, 5, llama_loss, backward_calls)
            return snapshot(model, optimizer)
        with twinmem.manage(model, optimizer, device=device, **limits) as runtime:
            train(model, optimizer, 5, llama_loss, backward_calls)
            assert runtime.totals.peak_model_bytes <= limits.get(
                "model_data_limit", 7.1 * weight_bytes(model)
            )
            assert (runtime.totals.evictions > 0) == bool(limits)
            # The fourth step has more passes than any before it, unless all have one.
            # The fifth has one pass, which the trace covers.
            assert [each.steady for each in runtime.history[3:]] == [len(backward_calls) == 1, True]
            return snapshot(model, optimizer)

    expected = result(None, 0.0)
    assert_same_bits(result({}, 0.0), expected)
    for limit, cpu_share in [(1_500_000, 0.0), (1_500_000, 0.3), (400_000, 1.0), (50_000, 0.0)]:
        assert_same_bits(result({"model_data_limit": limit}, cpu_share), expected)


def test_step_moves_no_state_and_forward_does(device):
    model, _, runtime = trained(device, width=600, policy="cpu")
    with runtime:
        before = runtime.totals.h2d_bytes_by_kind["optimizer_state"]
        model[0](torch.ones(1, 600, dtype=torch.bfloat16, device=TORCH_DEVICE))
        moved = runtime.totals.h2d_bytes_by_kind["optimizer_state"] - before
        assert 5 * weight_bytes(model[0]) <= moved < 5 * weight_bytes(model) / 2


def test_nothing_is_stored_twice(device):
    model, optimizer, runtime = trained(device, steps=5, width=256, model_data_limit="3MB")
    with runtime:
        mlp_loss(model).backward()
        optimizer.step()
        count = sum(weight.numel() for weight in model.parameters())
        assert (
            14 * count
            <= runtime.model_bytes("device") + runtime.model_bytes("host")
            <= 14.5 * count
        )


@pytest.mark.parametrize("host_share", [0.68, 0.75, 0.9])
def test_a_host_with_no_room_for_replicas_is_enough(device, host_share):
    plain, reference, _ = trained(steps=6, width=512)
    total = 7 * weight_bytes(plain)
    limits = {"model_data_limit": int(0.45 * total), "host_limit": int(host_share * total)}
    model, optimizer, runtime = trained(device, steps=6, width=512, **limits)
    with runtime:
        assert_same_bits(snapshot(model, optimizer), snapshot(plain, reference))
        assert runtime.totals.peak_host_bytes <= limits["host_limit"]


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


READS = {
    "op": lambda model: model[5][0].weight + 0,
    "tolist": lambda model: torch.tensor(model[5][0].weight.tolist()),
    "saved parameter": lambda model: saved_and_loaded(model[5][0].weight),
    "saved view": lambda model: saved_and_loaded(model[5][0].weight[1:]),
    "saved state dict": lambda model: saved_and_loaded(model.state_dict())["5.0.weight"],
    "saved model": lambda model: saved_and_loaded(model)[5][0].weight,
    "deep copy": lambda model: copy.deepcopy(model)[5][0].weight,
    "dlpack": lambda model: torch.from_dlpack(model[5][0].weight.data).clone(),
}


@pytest.mark.parametrize("cpu_share", [0.0, 1.0])
@pytest.mark.parametrize("read", READS)
def test_a_read_after_step_sees_the_update(device, read, cpu_share):
    expected = READS[read](trained()[0])
    model, _, runtime = trained(device, cpu_share=cpu_share, model_data_limit="200kB")
    with runtime:
        assert torch.equal(READS[read](model), expected)


def test_aliases_from_before_the_step_see_it(device):
    results = []
    for where in (None, device):
        model, optimizer, runtime = trained(where)
        aliases = {
            "model": model.state_dict(),
            "state": optimizer.state_dict()["state"][4]["exp_avg"],
        }
        train(model, optimizer, 1)
        results.append(saved_and_loaded(aliases))
    runtime.close()
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_updates_are_still_put_off_after_a_save(device):
    model, optimizer, runtime = trained(device, policy="cpu")
    with runtime:
        saved_and_loaded((model.state_dict(), optimizer.state_dict()))
        train(model, optimizer, 1)
        assert runtime.cpu_gpu_move_volume == 0
        optimizer.flush()
        assert runtime.cpu_gpu_move_volume >= 7 * weight_bytes(model)


def assign_data(weight, values):
    weight.data = values


@pytest.mark.parametrize("cpu_share", [0.0, 1.0])
@pytest.mark.parametrize(
    "write", [torch.Tensor.copy_, lambda w, values: w.data.copy_(values), assign_data]
)
def test_an_outside_write_reaches_the_master_of_the_elements_that_it_changes(
    device, write, cpu_share
):
    plain, reference, _ = trained()
    expected = reference.master_weight(plain[2][0].weight)
    assert not torch.equal(expected, plain[2][0].weight.float())
    values = plain[2][0].weight.detach().clone()
    values[::2] = expected[::2] = 0
    model, optimizer, runtime = trained(device, cpu_share=cpu_share, model_data_limit="100kB")
    with runtime:
        with torch.no_grad():
            write(model[2][0].weight, values)
        optimizer.param_groups[0]["lr"] = 0
        train(model, optimizer, 1)
        assert torch.equal(optimizer.master_weight(model[2][0].weight), expected)
        assert torch.equal(
            optimizer.master_weight(model[2][1].weight), reference.master_weight(plain[2][1].weight)
        )


@pytest.mark.parametrize("shown", [False, True])
@pytest.mark.parametrize("when", ["before manage", "after manage", "assigned after manage"])
def test_a_write_before_the_first_step_under_a_runtime_reaches_the_master(device, when, shown):
    model, optimizer, _ = trained()
    weight, other = model[2][0].weight, model[2][1].weight
    expected, unchanged = optimizer.master_weight(weight), optimizer.master_weight(other)
    optimizer.param_groups[0]["lr"] = 0
    train(model, optimizer, 1)
    if shown:
        assert optimizer.state[weight]["remainder"].any()
    values = weight.detach().clone()
    values[::2] = expected[::2] = 0.5
    if when == "before manage":
        weight.detach().copy_(values)
        expected = values.float()
    with twinmem.manage(model, optimizer, device, model_data_limit="100kB"), torch.no_grad():
        if when != "before manage":
            (assign_data if "assigned" in when else torch.Tensor.copy_)(weight, values)
        with torch.enable_grad():
            train(model, optimizer, 1)
        assert torch.equal(optimizer.master_weight(weight), expected)
        assert torch.equal(optimizer.master_weight(other), unchanged)


def test_weights_that_manage_loads_after_the_state_keep_their_low_bits(device, tmp_path):
    saved, saved_optimizer, _ = trained()
    save_file(saved.state_dict(), tmp_path / "model.safetensors")
    model, optimizer, _ = trained(steps=0)
    optimizer.load_state_dict(saved_optimizer.state_dict())
    with twinmem.manage(model, optimizer, device, weights=tmp_path / "model.safetensors"):
        assert_same_bits(snapshot(model, optimizer), snapshot(saved, saved_optimizer))


def zero_in_place(model, optimizer):
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


def never_zero(model, optimizer):
    optimizer.step()


def step_twice(model, optimizer):
    optimizer.step()
    optimizer.step()
    model.zero_grad()


def edit_gradients(model, optimizer):
    model[1][0].weight.grad.mul_(3)
    model[2][0].weight.grad.data.mul_(5)
    model[3][0].weight.grad = model[3][0].weight.grad.t()
    model[4][0].weight.grad = None
    nn.utils.clip_grad_value_(model.parameters(), 0.01)
    optimizer.step()
    model.zero_grad()


def edit_state(model, optimizer):
    optimizer.step()
    model.zero_grad()
    optimizer.state[model[1][0].weight]["exp_avg"].mul_(0.5)
    optimizer.state[model[2][0].weight]["exp_avg"] = torch.zeros(64, 64)
    del optimizer.state[model[3][0].weight]


def change_lr_after_step(model, optimizer):
    optimizer.step()
    optimizer.param_groups[0]["lr"] *= 2
    model.zero_grad()


def evaluate_after_step(model, optimizer):
    optimizer.step()
    model.zero_grad()
    with torch.inference_mode():
        mlp_loss(model)


@pytest.mark.parametrize(
    "habit",
    [
        zero_in_place,
        never_zero,
        step_twice,
        edit_gradients,
        edit_state,
        change_lr_after_step,
        evaluate_after_step,
    ],
)
def test_a_habit_gives_the_bits_of_immediate_updates(device, habit):
    def result(where, cpu_share=0.0):
        model, optimizer, runtime = trained(
            where, steps=0, cpu_share=cpu_share, model_data_limit="150kB"
        )
        for _ in range(4):
            mlp_loss(model).backward()
            habit(model, optimizer)
        if runtime:
            runtime.close()
        return snapshot(model, optimizer)

    expected = result(None)
    for cpu_share in SHARES:
        assert_same_bits(result(device, cpu_share), expected)


def test_edited_state_is_taken_over():
    model, optimizer, _ = trained()
    optimizer.state[model[2][0].weight]["step"] = 10
    del optimizer.state[model[3][0].weight]
    train(model, optimizer, 1)
    assert [optimizer.state[model[i][0].weight]["step"] for i in (1, 2, 3)] == [4, 11, 1]


@pytest.mark.parametrize("cpu_share", SHARES)
def test_training_goes_on_across_manage_and_close(device, cpu_share):
    def result(managed):
        model, optimizer, _ = trained(cpu_share=cpu_share)
        for _ in range(2):
            runtime = managed and twinmem.manage(
                model, optimizer, device=device, model_data_limit="100kB"
            )
            train(model, optimizer, 3)
            if runtime:
                runtime.close()
            train(model, optimizer, 1)
        return snapshot(model, optimizer)

    assert_same_bits(result(True), result(False))


def test_a_new_group_and_channels_last_weights(device):
    def result(managed):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3))
        model.to(TORCH_DEVICE, torch.bfloat16, memory_format=torch.channels_last)
        optimizer = AdamW(model[0].parameters())
        runtime = managed and twinmem.manage(model, optimizer, device=device, policy="cpu")
        images = torch.randn(2, 3, 8, 8).to(TORCH_DEVICE, torch.bfloat16)
        train(model, optimizer, 2, lambda model: model(images).square().mean())
        optimizer.add_param_group({"params": model[1].parameters(), "lr": 0.1})
        train(model, optimizer, 2, lambda model: model(images).square().mean())
        assert [optimizer.state[layer.weight]["step"] for layer in model] == [4, 2]
        if runtime:
            runtime.close()
        return snapshot(model, optimizer)

    assert_same_bits(result(True), result(False))


def test_a_graph_from_before_the_step_is_refused_as_in_pytorch(device):
    model, optimizer, runtime = trained(device)
    with runtime:
        loss = mlp_loss(model)
        loss.backward(retain_graph=True)
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("cpu_share", [0.0, 1.0])
def test_dropping_everything_with_updates_queued_frees_the_device(device, cpu_share):
    trained(device)[2].close()
    gc.collect()
    before = device.allocated_bytes
    trained(device, cpu_share=cpu_share, model_data_limit="200kB")
    gc.collect()
    assert device.allocated_bytes == before


def test_a_limit_below_a_weight_and_its_gradient_is_refused(device):
    model = mlp().bfloat16()
    with pytest.raises(
        twinmem.OutOfMemoryError, match=r"one op of the optimizer needs .* 0\.0\.weight"
    ):
        twinmem.manage(model, AdamW(model.parameters()), device=device, model_data_limit=12_000)


def test_pickling_a_model_runs_all_updates_before_it_reads_a_weight(device):
    class Witness:
        def __reduce__(self):
            volumes.append(runtime.cpu_gpu_move_volume)
            return int, ()

    volumes = []
    model, optimizer, runtime = trained(device, model_data_limit=weight_bytes(mlp()) // 4)
    with runtime:
        model[0].witness = Witness()
        torch.save((model, optimizer), io.BytesIO())
        assert volumes == [runtime.cpu_gpu_move_volume]
