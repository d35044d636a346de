"""Further modules and loose tensors share the model's limits, and its checkpoints if they train."""

import contextlib
import copy
import types

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import twinmem
from ranks import on_ranks
from support import DEVICE, TORCH_DEVICE, WIDTH, assert_same_bits, mlp, snapshot, weight_bytes
from twins import adamw, deferred_adamw

LIMIT = weight_bytes(mlp(4)) * 3 // 4


def other_mlp(seed):
    model = mlp(4)
    torch.manual_seed(seed)
    model.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    return model


class Job:
    """A student, a teacher, a critic that trains too, and two kinds of average of the student."""

    def __init__(self, device=None, make=adamw, seed=0, **options):
        self.student, self.teacher, self.critic = other_mlp(seed), other_mlp(1), other_mlp(seed + 2)
        self.average = copy.deepcopy(self.student).requires_grad_(False)
        self.shadow = [weight.detach().clone() for weight in self.student.parameters()]
        self.modules = {name: vars(self)[name] for name in ("teacher", "critic", "average")}
        if device is None:
            self.rt = contextlib.nullcontext()
            for module in (self.student, *self.modules.values()):
                module.to(TORCH_DEVICE)
            self.shadow = [tensor.to(TORCH_DEVICE) for tensor in self.shadow]
        else:
            self.rt = twinmem.manage(self.student, device=device, model_data_limit=LIMIT, **options)
            for name, module in self.modules.items():
                self.rt.manage_module(module, name=name)
            self.rt.manage_tensors(self.shadow, name="ema")
        self.optimizer = make(nn.ModuleList([self.student, self.critic]))
        if device is not None:
            self.rt.manage_optimizer(self.optimizer)

    def train(self, steps):
        for step in steps:
            generator = torch.Generator().manual_seed(step)
            inputs = torch.randn(8, WIDTH, generator=generator).to(TORCH_DEVICE)
            with torch.no_grad():
                target = self.teacher(inputs)
            (self.critic(self.student(inputs)) - target).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            with torch.no_grad():
                torch._foreach_lerp_(self.shadow, list(self.student.parameters()), 0.1)
            for own, weight in zip(
                self.average.parameters(), self.student.parameters(), strict=True
            ):
                own.data.lerp_(weight.data, 0.2)

    def values(self):
        shadow = {f"ema.{i}": each.to("cpu", copy=True) for i, each in enumerate(self.shadow)}
        return snapshot(nn.ModuleDict({"student": self.student, **self.modules})) | shadow


def plain_values(make, steps):
    job = Job(make=make)
    job.train(range(steps))
    return job.values()


def stored_members(folder):
    names = twinmem._core.CheckpointReader(folder).types("members")
    return {name.split(".")[0] for name in names}


@pytest.mark.parametrize("make", [adamw, deferred_adamw])
def test_all_train_under_one_limit_and_in_one_plan(device, make):
    expected, job = plain_values(make, 6), Job(device, make)
    with job.rt as rt:
        job.train(range(6))
        assert_same_bits(job.values(), expected)
        assert rt.last_iteration.steady
        assert rt.totals.peak_model_bytes <= LIMIT
        assert rt.model_bytes("device") + rt.model_bytes("host") > 5 * weight_bytes(job.student)
    assert_same_bits(job.values(), expected)
    assert all(each.is_cpu for each in (*job.shadow, *job.teacher.parameters()))
    assert not job.teacher[0][0]._forward_pre_hooks


def test_a_frozen_module_is_never_copied_back(device):
    teacher, inputs = other_mlp(1), torch.ones(8, WIDTH, device=TORCH_DEVICE)
    with twinmem.manage(model := mlp(4), device=device, model_data_limit=LIMIT) as rt:
        rt.manage_module(teacher)
        with torch.no_grad():
            for _ in range(3):
                teacher(model(inputs))
                rt.end_iteration()
        assert rt.last_iteration.h2d_bytes > LIMIT
        assert rt.totals.d2h_bytes == 0
        assert any(each.name.startswith("Sequential.3.") for each in rt.trace.tensors)


@pytest.mark.parametrize("make", [adamw, deferred_adamw])
def test_a_checkpoint_has_those_that_train(device, tmp_path, make):
    first = Job(device, make)
    with first.rt as rt:
        rt.save(tmp_path / "start")
        first.train(range(2))
        rt.save(tmp_path / "later")
        with pytest.raises(twinmem.InvalidArgumentError, match="lacks average, which trains"):
            rt.load(tmp_path / "start")
    assert stored_members(tmp_path / "start") == {"critic"}
    assert stored_members(tmp_path / "later") == {"critic", "average", "ema"}
    second = Job(device, make, seed=5)
    with second.rt as rt:
        rt.load(tmp_path / "later")
        rt.save(tmp_path / "again")
        second.train(range(2, 4))
        assert_same_bits(second.values(), plain_values(make, 4))
    assert stored_members(tmp_path / "again") == {"critic", "average", "ema"}

    alone = other_mlp(7)
    with twinmem.manage(alone, adamw(alone), device, weights=tmp_path / "later") as rt:
        assert_same_bits(snapshot(alone), snapshot(first.student))
        with pytest.raises(twinmem.InvalidArgumentError, match="has average, which the runtime"):
            rt.load(tmp_path / "later")
        rt.manage_tensors(short := [torch.ones(WIDTH, WIDTH)], name="ema")
        with pytest.raises(twinmem.InvalidArgumentError, match=r"has ema\.1, which ema lacks"):
            rt.load(tmp_path / "later", optimizers=False)
        assert short[0].all()


def test_running_statistics_count_as_training(device, tmp_path):
    norm = nn.BatchNorm1d(WIDTH).requires_grad_(False)
    inputs = torch.ones(8, WIDTH, device=TORCH_DEVICE)
    with twinmem.manage(mlp(1), device=device) as rt:
        rt.manage_module(norm, name="norm")
        for training, expected in ((False, set()), (True, {"norm"})):
            norm.train(training)(inputs)
            rt.save(tmp_path)
            assert stored_members(tmp_path) == expected


def test_a_save_runs_no_parametrization(device, tmp_path):
    """Reading this weight would take a step of its power iteration."""
    critic = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))
    with twinmem.manage(mlp(1), device=device) as rt:
        rt.manage_module(critic, name="critic")
        before = snapshot(critic)
        rt.save(tmp_path)
        assert_same_bits(snapshot(critic), before)


def test_tensors_that_were_replaced_are_freed_and_named(device, tmp_path):
    with twinmem.manage(mlp(1), device=device) as rt:
        before = rt.model_bytes("device") + rt.model_bytes("host")
        rt.manage_tensors(shadow := [torch.ones(WIDTH)], name="ema")
        shadow[0] = shadow[0] * 2
        assert rt.model_bytes("device") + rt.model_bytes("host") == before
        with pytest.warns(match="1 of the tensors of ema no longer exist"):
            rt.save(tmp_path)
        rt.manage_tensors(shadow, name="ema")
        rt.save(tmp_path)
        shadow[0].zero_()
        rt.load(tmp_path)
        assert shadow[0].tolist() == [2] * WIDTH


def test_a_module_may_share_layers_with_the_model(device, tmp_path):
    model, inputs = mlp(2), torch.ones(WIDTH, device=TORCH_DEVICE)
    reference = nn.Sequential(model[0], other_mlp(1)[1])
    expected = copy.deepcopy(reference).to(TORCH_DEVICE)(inputs)
    with twinmem.manage(model, adamw(model), device) as rt:
        for _ in range(2):
            rt.manage_module(reference, name="reference")
        assert torch.equal(reference(inputs), expected)
        assert rt.model_bytes("device") + rt.model_bytes("host") == weight_bytes(mlp(3))
        rt.save(tmp_path)
    assert not stored_members(tmp_path)


def test_a_module_on_the_meta_device_is_streamed_in(device, tmp_path):
    save_file(other_mlp(1).state_dict(), tmp_path / "teacher.safetensors")
    teacher = mlp(4).to("meta")
    with twinmem.manage(mlp(1), device=device, model_data_limit=LIMIT) as rt:
        with pytest.raises(twinmem.InvalidArgumentError, match="nothing gave values"):
            rt.manage_module(teacher, "teacher", init=lambda _: None)
        assert all(weight.is_meta for weight in teacher.parameters())
        rt.manage_module(teacher, "teacher", weights=tmp_path / "teacher.safetensors")
        assert_same_bits(snapshot(teacher), snapshot(other_mlp(1)))


def test_a_refused_call_changes_nothing(device):
    model, other = nn.ModuleDict({"body": mlp(1)}), mlp(1)
    with twinmem.manage(model, device=device, model_data_limit=LIMIT) as rt:
        rt.manage_module(mlp(1), name="first")
        for call, message in [
            (lambda: rt.manage_module(other, name="first"), "first is taken"),
            (lambda: rt.manage_module(other, name="body"), "body is taken"),
            (lambda: rt.manage_module(other, name="a.b"), "without dots"),
            (lambda: rt.manage_module([other]), "not list"),
            (lambda: rt.manage_module(nn.LazyLinear(2)), "no shape yet"),
            (lambda: rt.manage_tensors(torch.ones(2)), "list of tensors"),
            (lambda: rt.manage_tensors([1.0]), "tensors.0 is of type float"),
            (lambda: rt.manage_tensors([other[0][0].bias * 2]), "Detach it"),
            (lambda: rt.manage_tensors([torch.ones(2, device="meta")]), "no values"),
            (lambda: twinmem.manage(types.SimpleNamespace()), "go to rt.manage_tensors"),
        ]:
            with pytest.raises(twinmem.InvalidArgumentError, match=message):
                call()
        with pytest.raises(twinmem.OutOfMemoryError, match=r"for wide\.weight"):
            rt.manage_module(nn.Linear(WIDTH, 8 * WIDTH), name="wide")
        with twinmem.manage(other, device=device), pytest.raises(twinmem.StateError):
            rt.manage_module(other)
        assert rt.model_bytes("device") + rt.model_bytes("host") == weight_bytes(mlp(2))
        rt.manage_module(other, name="wide")
    with pytest.raises(twinmem.StateError, match="closed"):
        rt.manage_module(mlp(1))


def distils_on_ranks(group):
    def run(student, teacher, optimizer):
        inputs = torch.ones(8, WIDTH, device=TORCH_DEVICE)
        for _ in range(3):
            with torch.no_grad():
                target = teacher(inputs)
            (student(inputs) - target).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    expected = mlp(4).to(TORCH_DEVICE)
    run(expected, other_mlp(1).to(TORCH_DEVICE), adamw(expected))
    student, teacher = mlp(4), other_mlp(1)
    optimizer = adamw(student)
    with twinmem.manage(student, optimizer, DEVICE, process_group=group) as rt:
        rt.manage_module(teacher, name="teacher")
        run(student, teacher, optimizer)
        rt.manage_module(critic := mlp(1), name="critic")
        with pytest.raises(twinmem.InvalidArgumentError):
            rt.manage_optimizer(adamw(critic))
    assert_same_bits(snapshot(student), snapshot(expected))


def test_each_rank_keeps_a_whole_teacher():
    on_ranks(2, distils_on_ranks)
