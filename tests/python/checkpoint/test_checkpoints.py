"""`rt.save` and `rt.load`."""

import contextlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import twinmem
from support import (
    DEVICE,
    TORCH_DEVICE,
    WIDTH,
    assert_same_bits,
    llama,
    llama_loss,
    mlp,
    mlp_loss,
    snapshot,
    weight_bytes,
)
from twins import adamw, deferred_adamw, sgd

INDEX = "twinmem-checkpoint.json"


@contextlib.contextmanager
def managed(device, build=mlp, optimizer=adamw, share=None):
    model = build()
    stepper = optimizer and optimizer(model)
    most = share and int(weight_bytes(model) * share)
    with twinmem.manage(model, stepper, device, model_data_limit=most) as rt:
        yield model, stepper, rt


def steps(model, optimizer, count=2, loss_of=mlp_loss):
    for _ in range(count):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()


def scrambled(build):
    def other():
        model = build()
        for tensor in model.state_dict().values():
            tensor.add_(1)
        return model

    return other


def convolutions():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Dropout(0.2))
        for _ in range(8)
    ]
    return nn.Sequential(*blocks).to(memory_format=torch.channels_last)


def convolution_loss(model):
    return model(torch.randn(2, 8, 4, 4).to(model[0][0].weight)).square().mean()


def sometimes_idle(model):
    return mlp_loss(model if torch.rand(()) < 0.3 else model[:-1])


def stock(name, **options):
    return lambda model: getattr(torch.optim, name)(model.parameters(), **options)


CASES = {
    "tied": (lambda: llama(num_hidden_layers=2), llama_loss, adamw),
    "channels-last with dropout": (convolutions, convolution_loss, sgd),
    "idle layer": (mlp, sometimes_idle, adamw),
    "fused bf16": (lambda: mlp().bfloat16(), mlp_loss, stock("AdamW", fused=True)),
    "deferred fp32": (mlp, sometimes_idle, deferred_adamw),
    "deferred bf16": (lambda: llama(num_hidden_layers=2).bfloat16(), llama_loss, deferred_adamw),
    "deferred fp16": (lambda: convolutions().half(), convolution_loss, deferred_adamw),
    "factored state": (mlp, mlp_loss, stock("Adafactor")),
    "state from the start": (mlp, mlp_loss, stock("Adagrad")),
    "scalar state": (mlp, mlp_loss, stock("NAdam", lr=torch.tensor(0.01))),
}


@pytest.mark.parametrize("case", CASES)
def test_ten_steps_equal_five_and_five_under_another_limit(device, tmp_path, case):
    build, loss_of, optimizer = CASES[case]
    with managed(device, build, optimizer, 0.5) as (model, stepper, rt):
        steps(model, stepper, 5, loss_of)
        stepper.param_groups[0]["lr"] = stepper.param_groups[0]["lr"] * 2
        rt.save(tmp_path)
        steps(model, stepper, 5, loss_of)
        expected = snapshot(model, stepper)
    for share, earlier_steps in ((0.7, 0), (None, 3)):
        with managed(device, scrambled(build), optimizer, share) as (model, stepper, rt):
            steps(model, stepper, earlier_steps, loss_of)
            rt.load(tmp_path)
            steps(model, stepper, 5, loss_of)
            assert_same_bits(snapshot(model, stepper), expected)
            assert not share or rt.totals.peak_model_bytes <= weight_bytes(model) * share


@pytest.mark.parametrize("optimizer", [adamw, deferred_adamw])
def test_state_goes_by_name_and_state_that_was_not_saved_is_dropped(device, tmp_path, optimizer):
    with managed(device, optimizer=optimizer) as (model, first, rt):
        steps(model[:-1], first)
        rt.save(tmp_path)
        expected = snapshot(model, first)

    def backwards(model):
        return type(first)(list(model.parameters())[::-1])

    with managed(device, optimizer=backwards, share=0.5) as (model, optimizer, rt):
        steps(model, optimizer, 3)
        rt.load(tmp_path)
        assert_same_bits(snapshot(model, optimizer), expected)


def test_the_loss_scale_resumes(device, tmp_path):
    def scaling(model):
        return twinmem.optim.AdamW(model.parameters(), loss_scale="dynamic")

    with managed(device, optimizer=scaling) as (model, optimizer, rt):
        steps(model, optimizer, 2, lambda model: mlp_loss(model) * float("inf"))
        rt.save(tmp_path)
    with managed(device, optimizer=scaling) as (_, optimizer, rt):
        rt.load(tmp_path)
        assert (optimizer.loss_scale, optimizer.skipped_steps) == (65536 / 4, 2)


def test_weights_alone_replace_the_masters_too(device, tmp_path):
    with managed(device, lambda: mlp().bfloat16(), deferred_adamw, 0.5) as (model, optimizer, rt):
        save_file({n: torch.zeros(t.shape) for n, t in model.state_dict().items()}, tmp_path / "0")
        steps(model, optimizer)
        rt.load(tmp_path / "0")
        assert not any(optimizer.master_weight(block[0].weight).any() for block in model)


def test_saving_moves_nothing_to_the_device_and_keeps_the_trace(device, tmp_path):
    with managed(device, share=0.5) as (model, optimizer, rt):
        steps(model, optimizer, 4)
        before = rt.totals.h2d_bytes
        rt.save(tmp_path)
        assert rt.totals.h2d_bytes == before
        steps(model, optimizer, 1)
        assert rt.last_iteration.steady


def test_extra_data_comes_back(device, tmp_path):
    extra = {
        "step": 7,
        "naïve </script>": [None, True, 0.1, float("inf"), 2**80, "x"],
        3: {("a", 1): (1, 2), "tensor": "not one"},
    }
    with managed(device) as (_, optimizer, rt):
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5]).state_dict()
        rt.save(tmp_path / "a b" / "é", [extra, schedule, torch.arange(6).view(2, 3).t()])
        *plain, tensor = rt.load(tmp_path / "a b" / "é")
        assert plain == [extra, schedule]
        assert tensor.tolist() == [[0, 3], [1, 4], [2, 5]]
        with pytest.raises(twinmem.InvalidArgumentError, match=r"extra\.f, of type function"):
            rt.save(tmp_path / "b", {"f": steps})
    assert not list((tmp_path / "b").iterdir())


class Odd(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.scalar = nn.Parameter(torch.tensor(float(value)))
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.large = nn.Parameter(torch.randn(300_001))
        self.register_buffer("mask", torch.arange(5) < value)
        self.register_buffer("positions", (torch.arange(4) * value).expand(2, 4))
        self.register_buffer("cache", torch.tensor([value]), persistent=False)
        self.note = value

    def get_extra_state(self):
        return torch.tensor(self.note)

    def set_extra_state(self, state):
        self.note = int(state)


def test_a_load_in_inference_mode_can_be_trained_on(device, saved):
    with managed(device) as (model, optimizer, rt):
        with torch.inference_mode():
            rt.load(saved)
        steps(model, optimizer, 1)
        assert optimizer.state[model[0][0].weight]["step"] == 3


def test_tensors_under_keys_that_print_alike(device, tmp_path):
    with managed(device) as (_, _, rt):
        rt.save(tmp_path, {1: torch.tensor(1), "1": torch.tensor(2)})
        assert rt.load(tmp_path) == {1: 1, "1": 2}


def test_odd_tensors_module_state_and_parameters_outside_the_model(device, tmp_path):
    def run(value, act):
        outsider = nn.Parameter(torch.full((3,), float(value), device=TORCH_DEVICE))
        with managed(
            device, lambda: Odd(value), lambda m: torch.optim.Adam([*m.parameters(), outsider])
        ) as (model, optimizer, rt):
            sum(weight.sum() for weight in (*model.parameters(), outsider)).backward()
            optimizer.step()
            optimizer.zero_grad()
            act(rt)
            assert model.cache.item() == value
            return snapshot(model, optimizer) | {"outsider": outsider.detach().cpu()}

    expected = run(2, lambda rt: rt.save(tmp_path))
    assert_same_bits(run(3, lambda rt: rt.load(tmp_path)), expected)


def test_the_files_open_without_twinmem(device, tmp_path):
    with managed(device, llama, share=0.5) as (model, optimizer, rt):
        steps(model, optimizer, 2, llama_loss)
        rt.save(tmp_path)
        expected = snapshot(model, optimizer)
    read = {
        name: load_file(tmp_path / entry["parts"][0]["file"])[entry["parts"][0]["key"]]
        for section, tensors in json.loads((tmp_path / INDEX).read_text())["tensors"].items()
        for name, entry in tensors.items()
        if section != "extra"
    }
    assert_same_bits(read, expected)
    assert "lm_head.weight" not in load_file(next(tmp_path.glob("model-*")))


def test_compiling_changes_no_name(device, tmp_path):
    with managed(device, lambda: nn.Sequential(*map(torch.compile, mlp()))) as (_, _, rt):
        rt.save(tmp_path)
    with managed(device, scrambled(mlp)) as (model, _, rt):
        rt.load(tmp_path)
        assert_same_bits(snapshot(model), snapshot(mlp()))


def test_a_checkpoint_of_format_1_resumes(device):
    with managed(device, lambda: nn.Linear(2, 1), sgd) as (model, optimizer, rt):
        assert rt.load(Path(__file__).parents[2] / "data" / "checkpoint-v1") == {"epoch": 3}
        assert model.weight.tolist() == [[0.5, 1.0]]
        assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[1.0, 2.0]]
        assert optimizer.param_groups[0]["lr"] == 0.5


def edit_index(change):
    def damage(folder):
        index = json.loads((folder / INDEX).read_text())
        change(index)
        (folder / INDEX).write_text(json.dumps(index))

    return damage


def edit_file(pattern, change):
    def damage(folder):
        file = next(folder.glob(pattern))
        file.write_bytes(change(file.read_bytes()))

    return damage


def first_part(index):
    return index["tensors"]["model"]["7.0.weight"]["parts"][0]


DAMAGE = {
    "is damaged: 7.1.bias.exp_avg_sq": edit_file("opt*", lambda b: b[:-1] + bytes([b[-1] ^ 1])),
    "cut short": edit_file("model*", lambda b: b[:-1]),
    "does not start with a header": edit_file("opt*", lambda _: b""),
    "Git LFS": edit_file("model*", lambda _: b"version https://git-lfs.github.com/spec/v1\n"),
    "No such file": lambda folder: next(folder.glob("opt*")).unlink(),
    "not a checkpoint index": edit_file(INDEX, lambda b: b[: len(b) // 2]),
    "version is 2": edit_index(lambda index: index.update(version=2)),
    "same folder": edit_index(lambda index: first_part(index).update(file="../other")),
    "each element of 7.0.weight": edit_index(lambda index: first_part(index).update(begin=1)),
    "is no size": edit_index(lambda index: first_part(index).update(end=-1)),
    "lacks 7.0.weight": edit_index(lambda index: index["tensors"]["model"].pop("7.0.weight")),
    "index of .* is damaged": edit_index(lambda index: index["tensors"].pop("optimizer0")),
    "holds no checkpoint": lambda folder: (folder / INDEX).unlink(),
}


def assert_refused(device, folder, message, **setup):
    with managed(device, share=0.5, **setup) as (model, optimizer, rt):
        steps(model, optimizer, 1)
        before, random = snapshot(model, optimizer), torch.get_rng_state()
        with pytest.raises(twinmem.InvalidArgumentError, match=message):
            rt.load(folder)
        assert_same_bits(snapshot(model, optimizer), before)
        assert torch.equal(torch.get_rng_state(), random)


@pytest.fixture
def saved(device, tmp_path):
    with managed(device) as (model, optimizer, rt):
        steps(model, optimizer)
        rt.save(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_found_before_anything_changes(device, saved, message):
    DAMAGE[message](saved)
    assert_refused(device, saved, message)


def tied():
    model = mlp()
    model[7][0].weight = model[6][0].weight
    return model


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ({"build": lambda: mlp(9)}, "lacks 8.0.weight"),
        ({"build": lambda: mlp(7)}, "the model lacks: 7.0.bias"),
        ({"build": lambda: mlp(width=32), "optimizer": adamw}, r"0.0.weight is F32 \[32, 32\]"),
        ({"build": lambda: mlp().bfloat16()}, "is BF16"),
        ({"build": tied}, "are tied, but differ"),
        ({"optimizer": sgd}, "AdamW, not a torch SGD"),
        ({"optimizer": lambda model: adamw(model[1:])}, "differs in 0.0.bias"),
    ],
)
def test_another_model_or_optimizer_is_refused(device, saved, setup, message):
    assert_refused(device, saved, message, **setup)


def test_weights_alone_load_into_another_dtype_and_optimizer(device, saved):
    expected = {name: t.bfloat16() for name, t in load_file(next(saved.glob("model*"))).items()}
    with managed(device, lambda: mlp().bfloat16(), sgd, 0.5) as (model, optimizer, rt):
        rt.load(saved, optimizers=False)
        assert_same_bits(snapshot(model, optimizer), expected)
    with managed(device, optimizer=None) as (_, _, rt), pytest.warns(match="no optimizer"):
        rt.load(saved)


def test_a_checkpoint_with_no_description_as_cpp_writes_it(device, saved):
    edit_index(lambda index: index.update(extra=None))(saved)
    with managed(device, optimizer=None) as (model, _, rt):
        assert rt.load(saved) is None
        assert_same_bits(snapshot(model), load_file(next(saved.glob("model*"))))


def test_a_load_outdates_a_pending_backward(device, saved):
    with managed(device) as (model, _, rt):
        loss = mlp_loss(model)
        rt.load(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_save_replaces_only_its_own_files(device, saved):
    save_file({"mine": torch.ones(1)}, saved / "model.safetensors")
    old = {file.name for file in saved.iterdir()}
    with managed(device) as (_, _, rt):
        rt.save(saved)
        rt.load(saved)
        with pytest.raises(twinmem.Error, match="cannot create the folder"):
            rt.save(saved / INDEX)
    assert old & {file.name for file in saved.iterdir()} == {INDEX, "model.safetensors"}
    with pytest.raises(twinmem.StateError, match="closed"):
        rt.save(saved)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_full_disk_leaves_the_last_checkpoint(device, saved):
    before = contents(saved)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with managed(device, share=0.5) as (model, optimizer, rt):
        steps(model, optimizer)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3 * weight_bytes(model) // 2, limits[1]))
        try:
            with pytest.raises(twinmem.Error, match=r"cannot write .*optimizer0.*File too large"):
                rt.save(saved)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert contents(saved) == before
        steps(model, optimizer)


KILLED_SAVE = """
import resource, signal, sys, torch, twinmem
model = torch.nn.Linear(256, 256)
rt = twinmem.manage(model, device=sys.argv[2])
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
rt.save(sys.argv[1])
"""


def test_a_kill_during_a_save_leaves_the_last_checkpoint(device, saved):
    before = contents(saved)
    killed = subprocess.run([sys.executable, "-c", KILLED_SAVE, saved, DEVICE], check=False)
    assert killed.returncode == -signal.SIGXFSZ
    assert contents(saved).items() > before.items()
    with managed(device) as (_, _, rt):
        rt.load(saved)
        rt.save(saved)
    assert len(os.listdir(saved)) == len(before)


def test_a_moved_checkpoint_loads(device, saved, tmp_path):
    moved = shutil.move(saved, tmp_path / "elsewhere")
    edit_file(INDEX, lambda b: b"\xef\xbb\xbf" + b.replace(b"\n", b"\r\n"))(Path(moved))
    with managed(device) as (model, optimizer, rt):
        rt.load(Path(moved) / INDEX)
        assert optimizer.state[model[0][0].weight]["exp_avg"].shape == (WIDTH, WIDTH)


def test_the_users_keys_in_the_state_of_twinmems_adam_are_saved(device, tmp_path):
    with managed(device, optimizer=deferred_adamw) as (model, optimizer, rt):
        steps(model, optimizer)
        optimizer.state[model[0][0].weight]["slow"] = model[0][0].weight.detach().clone()
        rt.save(tmp_path)
        steps(model, optimizer)
        expected = snapshot(model, optimizer)
    with managed(device, optimizer=deferred_adamw) as (model, optimizer, rt):
        rt.load(tmp_path)
        steps(model, optimizer)
        assert_same_bits(snapshot(model, optimizer), expected)


def test_a_counter_in_extra_stays_one(device, tmp_path):
    with managed(device) as (_, optimizer, rt):
        rt.save(tmp_path, torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 3]).state_dict())
        assert list(rt.load(tmp_path)["milestones"].elements()) == [3, 3]
