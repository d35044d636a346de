"""What twinmem's Adam computes, and that it computes the same bits wherever it runs."""

import copy
import pickle

import pytest
import torch
from torch import nn

import twinmem
from support import TORCH_DEVICE, assert_same_bits, snapshot
from twinmem import _core
from twinmem.optim import Adam, AdamW

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SHAPES = [(1,), (7, 3), (1031,), (33, 129), (), (0,), (70_001,)]


def weights(dtype, shapes=SHAPES, device=TORCH_DEVICE):
    torch.manual_seed(0)
    return nn.ParameterList(nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in shapes)


def give_gradients(model, step):
    """Sizes from 1e-6 to 10. One weight has a gradient every third step."""
    generator = torch.Generator().manual_seed(step)
    for i, weight in enumerate(model):
        values = torch.randn(weight.shape, generator=generator) * 10.0 ** (step % 8 - 6)
        idle = i == 1 and step % 3 != 0
        weight.grad = None if idle else values.to(weight.device, weight.grad_dtype)


def run(model, optimizer, steps, first=0):
    for step in range(first, first + steps):
        give_gradients(model, step)
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(model, optimizer)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("ours", "stock", "maximize"),
    [(AdamW, torch.optim.AdamW, False), (Adam, torch.optim.Adam, True)],
)
def test_masters_follow_the_stock_optimizer_in_fp32(device, dtype, ours, stock, maximize):
    model = weights(dtype)
    masters = [nn.Parameter(weight.detach().float().clone()) for weight in model]
    settings = {"lr": 1e-3, "weight_decay": 0.1, "betas": (0.8, 0.95), "maximize": maximize}
    optimizer = ours(
        [{"params": model[:3]}, {"params": model[3:], "lr": 3e-3}], max_grad_norm=1.0, **settings
    )
    reference = stock([{"params": masters[:3]}, {"params": masters[3:], "lr": 3e-3}], **settings)
    schedulers = [
        torch.optim.lr_scheduler.CosineAnnealingLR(o, 150) for o in (optimizer, reference)
    ]
    with twinmem.manage(model, optimizer, device=device, model_data_limit="700kB") as runtime:
        for step in range(100):
            give_gradients(model, step)
            for weight, master in zip(model, masters, strict=True):
                master.grad = None if weight.grad is None else weight.grad.float().clone()
            norm = nn.utils.clip_grad_norm_(masters, 1.0)
            for stepper in (optimizer, reference, *schedulers):
                stepper.step()
            torch.testing.assert_close(optimizer.last_grad_norm, norm, rtol=1e-5, atol=0)
        assert runtime.totals.h2d_bytes_by_kind["optimizer_state"] > 0
        for weight, master in zip(model, masters, strict=True):
            torch.testing.assert_close(
                optimizer.master_weight(weight), master.detach(), rtol=5e-6, atol=5e-6
            )
            assert optimizer.state[weight]["step"] == reference.state[master]["step"]
            half_a_place = torch.finfo(dtype).eps / 2
            torch.testing.assert_close(
                weight.float(), optimizer.master_weight(weight), rtol=half_a_place, atol=1e-7
            )


PLACEMENTS = {
    "resident": ({}, 0.0, "avx512"),
    "streamed": ({"policy": "cpu"}, 0.0, "avx2"),
    "in slices": ({"model_data_limit": "600kB"}, 0.0, "portable"),
    "cpu, avx512": ({}, 1.0, "avx512"),
    "cpu, avx2": ({"model_data_limit": "600kB"}, 1.0, "avx2"),
    "cpu, portable": ({"policy": "cpu"}, 1.0, "portable"),
    "all at once": ({"model_data_limit": "1200kB"}, 0.5, "avx512"),
}


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {}),
        (torch.bfloat16, {"moments_dtype": torch.bfloat16, "accumulate_in_fp32": True}),
        (torch.float16, {}),
        (torch.float32, {}),
    ],
)
def test_every_path_and_simd_level_gives_the_same_bits(device, dtype, options):
    shapes = [*SHAPES, (40_003,), (30_000,)]
    model = weights(dtype, shapes)
    expected = run(model, AdamW(model, max_grad_norm=1.0, **options), 100)
    level = _core.simd_level()
    try:
        for name, (limits, cpu_share, simd) in PLACEMENTS.items():
            _core.limit_simd(simd)
            model = weights(dtype, shapes)
            optimizer = AdamW(model, max_grad_norm=1.0, cpu_share=cpu_share, **options)
            with twinmem.manage(model, optimizer, device=device, **limits) as runtime:
                assert_same_bits(run(model, optimizer, 100), expected)
                state_moves = runtime.last_iteration.h2d_bytes_by_kind["optimizer_state"]
                if name != "all at once":
                    assert (state_moves > 0) == (name in ("streamed", "in slices")), name
            assert_same_bits(snapshot(model, optimizer), expected)
    finally:
        _core.limit_simd(level)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_survives_a_step_without_force(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(TORCH_DEVICE)
    values = values[values.isfinite() & (values != 0)]
    weight = nn.Parameter(values.clone())
    weight.grad = values.clone().clamp(-1e15, 1e15) if dtype == torch.bfloat16 else values.clone()
    optimizer = AdamW([weight], lr=0, betas=(0.0, 0.0))
    optimizer.step()
    assert torch.equal(weight, values)
    assert torch.equal(optimizer.master_weight(weight), values.float())
    assert torch.equal(optimizer.state[weight]["exp_avg"], weight.grad.float())


def test_fp16_weights_round_as_pytorch_rounds():
    torch.manual_seed(0)
    values = (torch.randn(200_000) * 2.0 ** torch.randint(-26, 15, (200_000,))).half()
    weight = nn.Parameter(values[values.isfinite()].to(TORCH_DEVICE))
    weight.grad = torch.zeros_like(weight)
    optimizer = AdamW([weight], lr=0.25, weight_decay=1.0)
    optimizer.step()
    assert torch.equal(weight, optimizer.state[weight]["master"].half())


def test_a_nan_weight_stays_nan():
    weight = nn.Parameter(
        torch.tensor([-1, 0x7FFF], dtype=torch.int16).view(torch.bfloat16).to(TORCH_DEVICE)
    )
    weight.grad = torch.ones_like(weight)
    AdamW([weight]).step()
    assert weight.isnan().all()


def test_stochastic_rounding_keeps_changes_below_the_last_place():
    weight = nn.Parameter(torch.zeros(20_000, device=TORCH_DEVICE))
    optimizer = AdamW([weight], betas=(0.9, 0.999), moments_dtype=torch.bfloat16)
    for size in [100.0] + [0.0] * 200:
        weight.grad = torch.full_like(weight, size)
        optimizer.step()
    second = optimizer.state[weight]["exp_avg_sq"]
    assert second.dtype == torch.bfloat16
    # Rounding to nearest would leave it at 10.
    assert second.float().mean().item() == pytest.approx(10 * 0.999**200, rel=2e-3)


@pytest.mark.parametrize("cpu_share", [0.0, 1.0])
@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
def test_a_gradient_that_is_not_finite_changes_nothing(device, bad, cpu_share):
    model = weights(torch.bfloat16)
    optimizer = AdamW(model, cpu_share=cpu_share)
    with twinmem.manage(model, optimizer, device=device, policy="cpu"):
        before = run(model, optimizer, 4)
        give_gradients(model, 6)
        model[-1].grad[-1] = bad
        optimizer.step()
        optimizer.zero_grad()
        assert_same_bits(snapshot(model, optimizer), before)
        assert optimizer.skipped_steps == 1
        assert not optimizer.last_grad_norm.isfinite()


def test_the_dynamic_loss_scale_halves_and_doubles():
    weight = nn.Parameter(torch.ones(4, dtype=torch.float16, device=TORCH_DEVICE))
    optimizer = AdamW([weight], loss_scale="dynamic", loss_scale_growth_interval=3)
    scales = []
    for _ in range(7):
        optimizer.scale_loss(3 * weight.float().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        scales.append(optimizer.loss_scale)
    # 3 * 2**15 is too large for fp16.
    assert scales == [2.0**power for power in (15, 14, 14, 14, 15, 14, 14)]
    assert optimizer.state[weight]["step"] == 4
    assert optimizer.last_grad_norm == 6


def test_a_grad_scaler_gives_the_bits_of_an_unscaled_run():
    results = []
    for enabled in (False, True):
        model = weights(torch.float32)
        optimizer = AdamW(model, max_grad_norm=1.0)
        scaler = torch.amp.GradScaler(TORCH_DEVICE.type, enabled=enabled)
        for _ in range(3):
            scaler.scale(sum(weight.square().sum() for weight in model)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        results.append(snapshot(model, optimizer))
    assert_same_bits(*results)


def test_fp32_accumulation_keeps_small_gradients(device):
    model = weights(torch.bfloat16, [(4,)])
    optimizer = AdamW(model, accumulate_in_fp32=True)
    with twinmem.manage(model, optimizer, device=device):
        for size in [256.0] + [0.25] * 8:
            (model[0].float().sum() * size).backward()
        optimizer.step()
        assert optimizer.last_grad_norm == 2 * 258


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("how", ["state_dict", "pickle", "deepcopy"])
def test_resuming_is_exact(device, dtype, how):
    model = weights(dtype)
    optimizer = AdamW(model, max_grad_norm=1.0)
    with twinmem.manage(model, optimizer, device=device, policy="cpu"):
        run(model, optimizer, 5)
        if how == "state_dict":
            resumed = weights(dtype)
            second = AdamW(resumed, lr=1.0, max_grad_norm=1.0)
            resumed.load_state_dict(model.state_dict())
            second.load_state_dict(optimizer.state_dict())
        elif how == "pickle":
            resumed, second = pickle.loads(pickle.dumps((model, optimizer)))
        else:
            resumed, second = copy.deepcopy((model, optimizer))
        assert_same_bits(run(resumed, second, 5, first=5), run(model, optimizer, 5, first=5))


def test_the_state_dict_goes_to_stock_adamw_and_back():
    model = weights(torch.float32)
    expected = run(model, torch.optim.AdamW(model, lr=0.01), 12)
    model = weights(torch.float32)
    optimizer = AdamW(model, lr=0.01)
    for part, kind in enumerate((torch.optim.AdamW, AdamW)):
        run(model, optimizer, 4, first=4 * part)
        saved = optimizer.state_dict()
        optimizer = kind(model)
        optimizer.load_state_dict(saved)
    torch.testing.assert_close(run(model, optimizer, 4, first=8), expected)


def test_a_remainder_that_a_stock_optimizer_has_cast_is_left_out():
    model = weights(torch.bfloat16)
    optimizer, stock = AdamW(model), torch.optim.AdamW(model)
    run(model, optimizer, 2)
    stock.load_state_dict(optimizer.state_dict())
    optimizer.load_state_dict(stock.state_dict())
    assert all(torch.equal(optimizer.master_weight(weight), weight.float()) for weight in model)


def test_a_state_dict_that_does_not_match_changes_nothing():
    model, other = weights(torch.bfloat16, [(3,), (4,)]), weights(torch.bfloat16, [(3,), (5,)])
    optimizer, wrong = AdamW(model), AdamW(other, lr=1.0)
    before = run(model, optimizer, 2)
    run(other, wrong, 5)
    for saved, message in [
        (wrong.state_dict(), r"no exp_avg of the shape \[4\]"),
        (AdamW(other[:1]).state_dict(), r"groups of \[1\] parameters, not \[2\]"),
        (torch.optim.AdamW(model, amsgrad=True).state_dict(), "amsgrad"),
        (AdamW(model).state_dict() | {"twinmem": {"version": 2}}, "format version 2"),
    ]:
        with pytest.raises(twinmem.InvalidArgumentError, match=message):
            optimizer.load_state_dict(saved)
        assert_same_bits(snapshot(model, optimizer), before)
        assert optimizer.param_groups[0]["lr"] == 1e-3


def test_the_first_format_of_the_state_dict_loads():
    (weight,) = weights(torch.bfloat16, [(2,)])
    optimizer = AdamW([weight], loss_scale="dynamic")
    state = {
        "step": torch.tensor(7.0),
        "exp_avg": torch.tensor([0.5, -0.25]),
        "exp_avg_sq": torch.tensor([4.0, 1.0]),
        "remainder": torch.tensor([3, -3], dtype=torch.int16),
    }
    extra = {"version": 1, "loss_scale": 512.0, "finite_steps": 5, "skipped_steps": 2}
    optimizer.load_state_dict(
        {"state": {0: state}, "param_groups": [{"params": [0], "lr": 0.5}], "twinmem": extra}
    )
    saved = optimizer.state_dict()
    assert_same_bits({key: value.cpu() for key, value in saved["state"][0].items()}, state)
    assert saved["twinmem"] == extra
    assert saved["param_groups"][0]["lr"] == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr is -1"),
        ({"lr": float("nan")}, "lr is nan"),
        ({"betas": (0.9, 1.0)}, "a beta is 1"),
        ({"max_grad_norm": 0}, "max_grad_norm is 0"),
        ({"loss_scale": "on"}, 'loss_scale is a number or "dynamic"'),
        ({"loss_scale": 0}, "loss_scale is 0"),
        ({"cpu_share": 1.5}, "cpu_share is 1.5"),
        ({"moments_dtype": torch.float16}, "moments_dtype"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(twinmem.InvalidArgumentError, match=message):
        AdamW(weights(torch.float32), **options)


def test_a_parameter_that_cannot_be_updated_stops_the_whole_step():
    good = nn.Parameter(torch.ones(2, device=TORCH_DEVICE))
    wide = nn.Parameter(torch.ones(2, dtype=torch.float64, device=TORCH_DEVICE))
    table = nn.Embedding(4, 2, sparse=True, device=TORCH_DEVICE)
    (good.sum() + wide.sum() + table(torch.tensor([1], device=TORCH_DEVICE)).sum()).backward()
    for bad, message in [(wide, "parameter 1: it is of type Double"), (table.weight, "sparse")]:
        optimizer = AdamW([good, bad])
        with pytest.raises(twinmem.InvalidArgumentError, match=message):
            optimizer.step()
        assert good.tolist() == [1, 1]
        assert not optimizer.state
