"""What AdamW8bit computes and keeps, and that it computes the same bits wherever it runs."""

import inspect
import math

import pytest
import torch
from torch import nn

import twinmem
from support import TORCH_DEVICE, assert_same_bits, mlp, mlp_loss, snapshot, weight_bytes
from twinmem import _core
from twinmem.optim import AdamW, AdamW8bit

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
CODED = {"step", "remainder", "exp_avg_codes", "exp_avg_sq_codes", "moment_scales"}
WIDE = {"step", "remainder", "exp_avg", "exp_avg_sq"}


def weights(dtype, shapes=((4096,), (33, 129), (7, 3), (0,), (70_001,)), device=TORCH_DEVICE):
    torch.manual_seed(0)
    return nn.ParameterList(nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in shapes)


def noisy(weight, step):
    """Some are zero, and the others' sizes differ by up to a factor that grows along the tensor."""
    count, generator = weight.numel(), torch.Generator().manual_seed(step)
    place = torch.arange(count)
    sizes = 10.0 ** (-(place % 7) * 1.5 * place / max(count, 1)) * (place % 13 != 0)
    return (torch.randn(count, generator=generator) * sizes).view(weight.shape)


def run(model, optimizer, steps, gradient=noisy):
    for step in steps:
        for weight in model:
            weight.grad = gradient(weight, step).to(weight.device, weight.grad_dtype)
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(model, optimizer)


def moves(kind, gradient, steps, dtype=torch.float32, **settings):
    """Each step's change of each element, in units of the learning rate."""
    model = nn.ParameterList([torch.zeros(4096, dtype=dtype, device=TORCH_DEVICE)])
    optimizer = kind(model.parameters(), **({"lr": 1.0, "weight_decay": 0} | settings))
    path = [torch.zeros(4096, device=TORCH_DEVICE)]
    for step in range(steps):
        model[0].grad = gradient(model[0], step).to(TORCH_DEVICE, dtype)
        optimizer.step()
        path.append(optimizer.master_weight(model[0]))
    return torch.stack(path).diff(dim=0).cpu()


def normal(step):
    return torch.randn(4096, generator=torch.Generator().manual_seed(step))


def test_it_has_the_options_of_adamw_less_the_type_of_the_moments():
    options = dict(inspect.signature(AdamW).parameters)
    del options["moments_dtype"]
    assert dict(inspect.signature(AdamW8bit).parameters) == options


@each_dtype
def test_it_moves_as_fp32_state_does(dtype):
    def gradient(_, step):
        return normal(step) + 0.3

    exact, coded = (
        moves(kind, gradient, 400, dtype, lr=1e-3).sum(0) for kind in (AdamW, AdamW8bit)
    )
    assert coded.mean() / exact.mean() == pytest.approx(1, abs=0.01)
    assert (coded - exact).norm() < 0.06 * exact.norm()


@pytest.mark.parametrize("ratio", [1e3, 1e6, 1e9, 1e14])
def test_no_update_runs_away_when_the_gradients_of_a_block_differ(ratio):
    small = torch.arange(4096) % 2 == 0

    def gradient(_, step):
        return (normal(step) + 0.3) * torch.where(small, 1 / ratio, 1)

    exact, coded = (moves(kind, gradient, 400, eps=1e-30) for kind in (AdamW, AdamW8bit))
    assert coded.abs().max() < 1.5 * exact.abs().max()
    travelled = [coded[:, part].sum() / exact[:, part].sum() for part in (~small, small)]
    assert travelled[0] == pytest.approx(1, abs=0.03)
    if ratio <= 1e6:
        assert travelled[1] == pytest.approx(1, abs=0.03)
    else:
        assert 0 <= travelled[1] < 1


@pytest.mark.parametrize("beta2", [0.95, 0.999])
@pytest.mark.parametrize("idle", ["whole blocks", "a part of each block"])
def test_no_update_runs_away_when_gradients_are_zero_for_long(idle, beta2):
    place = torch.arange(4096)
    rare = place < 2048 if idle == "whole blocks" else place % 2 == 0

    def gradient(_, step):
        return normal(step) * (~rare | (step % 1000 < 3))

    exact, coded = (moves(kind, gradient, 2003, betas=(0.9, beta2)) for kind in (AdamW, AdamW8bit))
    assert coded.abs().max() < 1.5 * exact.abs().max()
    assert coded[300:1000, rare].abs().max() < 1e-3
    # The second moment has decayed as it should, so the next gradients count as much.
    assert coded[2000:, rare].norm() / exact[2000:, rare].norm() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_steps_below_the_last_place_of_the_master_add_up(dtype):
    model = nn.ParameterList([torch.full((4096,), 1.5, dtype=dtype, device=TORCH_DEVICE)])
    optimizer = AdamW8bit(model.parameters(), lr=1e-6, weight_decay=0)
    run(model, optimizer, range(300), lambda weight, _: torch.ones_like(weight))
    moved = 1.5 - optimizer.master_weight(model[0]).double()
    assert moved.mean().item() == pytest.approx(3e-4, rel=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_step_without_force_changes_no_weight_and_no_master(dtype):
    values = torch.arange(2**16).to(torch.int16).view(dtype)
    model = nn.ParameterList([values[values.isfinite()].to(TORCH_DEVICE), *weights(dtype)])
    optimizer = AdamW8bit([{"params": model[:1], "lr": 0}, {"params": model[1:]}])
    run(model, optimizer, range(3))
    assert torch.equal(model[0].cpu(), values[values.isfinite()])
    before = [(weight.clone(), optimizer.master_weight(weight)) for weight in model]
    optimizer.param_groups[1]["lr"] = 0
    run(model, optimizer, range(3))
    for weight, (value, master) in zip(model, before, strict=True):
        assert torch.equal(weight, value)
        assert torch.equal(optimizer.master_weight(weight), master)


@each_dtype
@pytest.mark.parametrize("options", [{}, {"accumulate_in_fp32": True, "maximize": True, "seed": 5}])
def test_every_path_and_simd_level_gives_the_same_bits(device, dtype, options):
    def result(limit=None, cpu_share=0.0, where=TORCH_DEVICE):
        model = weights(dtype, device=where)
        optimizer = AdamW8bit(model.parameters(), cpu_share=cpu_share, **options)
        if limit is None:
            return run(model, optimizer, range(6))
        with twinmem.manage(model, optimizer, device, model_data_limit=limit):
            return run(model, optimizer, range(6))

    expected = result()
    pair = 70_001 * (dtype.itemsize + (4 if options else dtype.itemsize))
    # Resident, streamed, and in slices.
    for limit in (10 * pair, pair + 225_000, pair + 20_000):
        assert_same_bits(result(limit), expected)
    best = _core.simd_level()
    try:
        for level in ("portable", "avx2", "avx512"):
            _core.limit_simd(level)
            assert_same_bits(result(2 * pair, cpu_share=1.0), expected)
    finally:
        _core.limit_simd(best)


@each_dtype
def test_extreme_values_give_the_same_bits_on_the_device_and_the_cpu(device, dtype):
    def gradient(weight, step):
        sizes = torch.logspace(-44, math.log10(torch.finfo(dtype).max) - 1, weight.numel())
        return (normal(step) * sizes).roll(step * 50)

    def result(cpu_share):
        model = weights(dtype, [(4096,)])
        with torch.no_grad():
            model[0][:3] = torch.tensor([math.nan, math.inf, -math.inf])
        optimizer = AdamW8bit(model.parameters(), cpu_share=cpu_share)
        with twinmem.manage(model, optimizer, device):
            found = run(model, optimizer, range(4), gradient)
            assert optimizer.skipped_steps == 0
            assert model[0][3:].isfinite().all()
        return {name: tensor.view(-1).view(torch.uint8) for name, tensor in found.items()}

    assert_same_bits(result(1.0), result(0.0))


def test_a_weight_that_starts_anywhere_in_memory_gets_the_same_bits():
    def result(offset):
        flat = torch.zeros(5000 + offset, dtype=torch.bfloat16, device=TORCH_DEVICE)
        model = nn.ParameterList([flat[offset:]])
        return run(model, AdamW8bit(model.parameters()), range(3))

    assert_same_bits(result(3), result(0))


def test_a_bf16_parameter_takes_seven_bytes(device):
    model = mlp(4, 512).bfloat16()
    optimizer = AdamW8bit(model.parameters())
    with twinmem.manage(model, optimizer, device, model_data_limit="3MB") as rt:
        for _ in range(4):
            optimizer.zero_grad()
            mlp_loss(model).backward()
            optimizer.step()
        optimizer.flush()
        size = (rt.model_bytes("device") + rt.model_bytes("host")) / (weight_bytes(model) / 2)
    assert 7 < size < 7.25


def test_small_weights_other_layouts_and_groups_that_ask_keep_fp32_state():
    def trained(kind):
        model = weights(torch.bfloat16, [(4096,), (4095,), (8, 8, 8, 8), (4096,)])
        model[2].data = model[2].data.contiguous(memory_format=torch.channels_last)
        optimizer = kind([{"params": model[:3]}, {"params": model[3:], "fp32_state": True}])
        return run(model, optimizer, range(3)), [set(optimizer.state[each]) for each in model]

    (coded, keys), (exact, _) = trained(AdamW8bit), trained(AdamW)
    assert keys == [CODED, WIDE, WIDE, WIDE]
    assert_same_bits(*({k: v for k, v in each.items() if k[0] != "0"} for each in (coded, exact)))


@pytest.mark.parametrize("change", ["the group", "the layout"])
def test_the_state_follows_a_change_in_the_middle_of_a_run(device, change):
    def result(kind, limit):
        model = weights(torch.bfloat16, [(16, 8, 8, 8)])
        optimizer = kind(model.parameters())
        start, keys = optimizer.master_weight(model[0]), []
        with twinmem.manage(model, optimizer, device, model_data_limit=limit):
            for lap, wide in enumerate([False, True, False]):
                if change == "the group":
                    optimizer.param_groups[0]["fp32_state"] = wide
                else:
                    model.to(memory_format=torch.channels_last if wide else torch.contiguous_format)
                run(model, optimizer, range(4 * lap, 4 * lap + 4))
                keys.append(set(optimizer.state[model[0]]))
            return optimizer.master_weight(model[0]) - start, keys

    (coded, keys), (exact, _) = result(AdamW8bit, "60kB"), result(AdamW, None)
    assert keys == [CODED, WIDE, CODED]
    assert torch.equal(coded, result(AdamW8bit, None)[0])
    assert (coded - exact).abs().median() < 0.1 * exact.abs().median()


@pytest.mark.parametrize("cpu_share", [0.0, 1.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_outside_write_reaches_only_the_elements_that_it_changes(device, dtype, cpu_share):
    model = weights(dtype, [(4096,), (4096,)])
    optimizer = AdamW8bit(model.parameters(), cpu_share=cpu_share)
    with twinmem.manage(model, optimizer, device, model_data_limit="24kB"):
        run(model, optimizer, range(3))
        expected = optimizer.master_weight(model[0])
        assert not torch.equal(expected, model[0].float())
        with torch.no_grad():
            model[0][::2] = expected[::2] = 100
        optimizer.param_groups[0]["lr"] = 0
        run(model, optimizer, [3])
        assert torch.equal(optimizer.master_weight(model[0]), expected)


@pytest.mark.parametrize("cpu_share", [0.0, 1.0])
def test_clipping_loss_scaling_schedulers_and_skipped_steps(device, cpu_share):
    def result(scale):
        model = weights(torch.float32)
        optimizer = AdamW8bit(
            model.parameters(), max_grad_norm=1.0, loss_scale=scale, cpu_share=cpu_share
        )
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        with twinmem.manage(model, optimizer, device):
            for step in range(3):
                found = run(model, optimizer, [step], lambda *given: noisy(*given) * scale)
                norm = torch.cat([noisy(weight, step).view(-1) for weight in model]).double().norm()
                assert optimizer.last_grad_norm.item() == pytest.approx(norm.item())
                scheduler.step()
            if scale > 1:
                found = run(model, optimizer, [3], lambda *given: noisy(*given) * math.inf)
            assert optimizer.skipped_steps == (scale > 1)
        return found

    assert_same_bits(result(1024.0), result(1.0))


@pytest.mark.parametrize("kind", [AdamW, torch.optim.AdamW, AdamW8bit])
def test_a_host_that_is_too_small_is_told_what_8_bit_state_would_take(device, kind):
    model = mlp(8, 256)
    with pytest.raises(twinmem.HostMemoryError) as refused:
        twinmem.manage(
            model, kind(model.parameters()), device, model_data_limit="2MiB", host_limit="3MiB"
        )
    advice = "state takes 4.05 MiB, and that of twinmem's AdamW8bit would take 1.06 MiB"
    assert (advice in str(refused.value)) == (kind is not AdamW8bit)
