"""8-bit state resumes exactly, and a run moves between it, fp32 state and stock AdamW."""

import copy
import functools
import itertools
import pickle
import re

import pytest
import torch
from torch import nn

import twinmem
from support import TORCH_DEVICE, assert_same_bits, snapshot
from twinmem.optim import AdamW, AdamW8bit

KINDS = {"fp32": AdamW, "8-bit": AdamW8bit, "stock": torch.optim.AdamW}
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])


class Run:
    """The first weight is longer than what is converted at a time."""

    def __init__(self, kind, dtype, seed=0, shapes=((300_001,), (33, 129), (5,)), **options):
        torch.manual_seed(seed)
        self.model = nn.ParameterList(torch.randn(each).to(TORCH_DEVICE, dtype) for each in shapes)
        self.optimizer = kind(self.model.parameters(), **options)

    def manage(self, device, **limits):
        return twinmem.manage(self.model, self.optimizer, device, **limits)

    def train(self, steps):
        for step in steps:
            generator = torch.Generator().manual_seed(step)
            for weight in self.model:
                weight.grad = (torch.randn(weight.shape, generator=generator) + 3).to(weight)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return snapshot(self.model, self.optimizer)

    def masters(self):
        master = getattr(self.optimizer, "master_weight", lambda weight: weight.detach().float())
        return torch.cat([master(weight).view(-1).cpu() for weight in self.model])

    def moments(self):
        """As fp32, whatever the optimizer keeps."""
        wide = AdamW([nn.Parameter(weight.detach().clone()) for weight in self.model])
        wide.load_state_dict(self.optimizer.state_dict())
        keys = ("exp_avg", "exp_avg_sq")
        return torch.cat([own[key].view(-1).cpu() for own in wide.state.values() for key in keys])


@each_dtype
@pytest.mark.parametrize("how", ["checkpoint", "state dict", "pickle"])
def test_8_bit_state_resumes_exactly(device, tmp_path, dtype, how):
    whole, resumed = Run(AdamW8bit, dtype, lr=0.01), Run(AdamW8bit, dtype, seed=1)
    with whole.manage(device) as rt:
        whole.train(range(3))
        rt.save(tmp_path)
        saved = copy.deepcopy((whole.model.state_dict(), whole.optimizer.state_dict()))
        pickled = pickle.dumps((whole.model, whole.optimizer))
        expected = whole.train(range(3, 6))
    if how == "pickle":
        resumed.model, resumed.optimizer = pickle.loads(pickled)
    with resumed.manage(device, model_data_limit=700_000 * dtype.itemsize) as rt:
        if how == "checkpoint":
            rt.load(tmp_path)
        elif how == "state dict":
            resumed.optimizer.load_state_dict(saved[1])
            resumed.model.load_state_dict(saved[0])
        assert_same_bits(resumed.train(range(3, 6)), expected)


@each_dtype
@pytest.mark.parametrize(("source", "target"), itertools.permutations(KINDS, 2))
def test_a_run_moves_to_another_optimizer(device, tmp_path, dtype, source, target):
    first = Run(KINDS[source], dtype, lr=0.01, betas=(0.8, 0.9), eps=1e-4)
    with first.manage(device) as rt:
        first.train(range(3))
        rt.save(tmp_path)
        masters, moments = first.masters(), first.moments()
        weights = snapshot(first.model)
        first.train([3])
        expected = first.masters()

    second = Run(KINDS[target], dtype, seed=1)
    with second.manage(device, model_data_limit=1_300_000 * dtype.itemsize) as rt:
        rt.load(tmp_path)
        assert_same_bits(snapshot(second.model), weights)
        assert second.optimizer.param_groups[0]["betas"] == (0.8, 0.9)
        assert [own["step"] for own in second.optimizer.state.values()] == [3, 3, 3]
        last_place = torch.finfo(dtype).eps
        # Half a step of a code, half a place of a stock moment, or nothing.
        lost = {"8-bit": 1 / 15, "stock": last_place, "fp32": 0}[target]
        torch.testing.assert_close(second.moments(), moments, rtol=lost, atol=lost / 100)
        lost = {"8-bit": last_place / 255, "stock": last_place / 2, "fp32": 0}[target]
        torch.testing.assert_close(second.masters(), masters, rtol=lost, atol=lost / 1000)
        second.train([3])
        torch.testing.assert_close(second.masters(), expected, rtol=2 * last_place, atol=1e-3)


@each_dtype
def test_8_bit_state_is_the_same_after_a_way_through_fp32_state(dtype):
    first, wide, back = (Run(kind, dtype) for kind in (AdamW8bit, AdamW, AdamW8bit))
    first.train(range(3))
    for source, target in itertools.pairwise([first, wide, back]):
        target.model.load_state_dict(source.model.state_dict())
        target.optimizer.load_state_dict(source.optimizer.state_dict())
    assert torch.equal(back.masters(), first.masters())
    assert (back.moments() != first.moments()).float().mean() < 0.02


def test_settings_that_choose_an_implementation_stay_the_optimizers_own(device, tmp_path):
    def moved(source, target):
        first, second = Run(source, torch.float32), Run(target, torch.float32)
        with first.manage(device) as rt:
            first.train([0])
            rt.save(tmp_path)
        with second.manage(device) as rt:
            rt.load(tmp_path)
            second.train([1])
        return second.optimizer

    def wide(weights):
        return AdamW8bit([{"params": weights, "fp32_state": True}])

    assert moved(AdamW8bit, functools.partial(torch.optim.AdamW, fused=True)).param_groups[0][
        "fused"
    ]
    assert all("exp_avg" in own for own in moved(AdamW8bit, wide).state.values())
    amsgrad = functools.partial(torch.optim.AdamW, amsgrad=True)
    for pair in itertools.permutations([amsgrad, AdamW8bit]):
        with pytest.raises(twinmem.InvalidArgumentError, match="amsgrad"):
            moved(*pair)


def test_state_that_a_stock_optimizer_has_cast_is_refused_and_changes_nothing():
    run, stock = Run(AdamW8bit, torch.bfloat16), Run(torch.optim.AdamW, torch.bfloat16)
    run.train([0])
    stock.optimizer.load_state_dict(run.optimizer.state_dict())
    expected = run.train([1])
    with pytest.raises(twinmem.InvalidArgumentError, match="have been cast from Char to BFloat16"):
        run.optimizer.load_state_dict(stock.optimizer.state_dict())
    assert_same_bits(run.train([]), expected)


def test_the_host_memory_that_training_needs_also_holds_a_conversion_and_a_save(device, tmp_path):
    shapes = [(256, 256)] * 80
    first = Run(AdamW, torch.bfloat16, shapes=shapes)
    with first.manage(device) as rt:
        first.train([0])
        rt.save(tmp_path)
    second = Run(AdamW8bit, torch.bfloat16, shapes=shapes)
    with pytest.raises(twinmem.HostMemoryError) as refused:
        second.manage(device, model_data_limit="15MiB", host_limit="11MiB")
    least = int(re.search(r"at least (\d+) bytes", str(refused.value))[1])
    assert least < 7.25 * 512 * 512 * 20 - 13 * 2**20
    with second.manage(device, model_data_limit="15MiB", host_limit=least) as rt:
        rt.load(tmp_path)
        for step in range(1, 5):
            for weight in second.model:
                (weight * step).sum().backward()
            second.optimizer.step()
            second.optimizer.zero_grad()
            rt.save(tmp_path)
        assert rt.totals.peak_host_bytes <= least
