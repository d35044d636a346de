"""AdamW8bit on shares: blocks count from the start of the whole weight, whatever the ranks."""

import copy

import pytest
import torch
from torch import nn

import twinmem
from ranks import on_ranks
from support import DEVICE, TORCH_DEVICE, assert_same_bits, snapshot
from twinmem.optim import AdamW, AdamW8bit


class Net(nn.Module):
    """Its gradients are small whole numbers, so that their mean over ranks is exact."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        shapes = [(5,), (33, 129), (3,), (20_001,), (4096,), (700,)]
        self.weights = nn.ParameterList(torch.randn(shape).bfloat16() for shape in shapes)

    def forward(self, step):
        generator = torch.Generator().manual_seed(step)
        return sum(
            (weight * torch.randint(-8, 9, weight.shape, generator=generator).to(weight)).sum()
            for weight in self.weights
        )


def train(model, optimizer, steps):
    for step in steps:
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()


def unsharded(steps):
    model = Net().to(TORCH_DEVICE)
    optimizer = AdamW8bit(model.parameters())
    train(model, optimizer, range(steps))
    return model, optimizer


def goes_on(group, folder, step):
    model = Net()
    optimizer = AdamW8bit(model.parameters(), cpu_share=0.5)
    with twinmem.manage(model, optimizer, DEVICE, process_group=group) as rt:
        if step > 0:
            rt.load(folder)
        train(model, optimizer, [step, step + 1])
        rt.save(folder)
    assert_same_bits(snapshot(model, optimizer), snapshot(*unsharded(step + 2)))


def test_any_number_of_ranks_gives_the_bits_of_one_and_resumes_from_any_other(tmp_path):
    on_ranks(2, goes_on, tmp_path, 0)
    goes_on(None, tmp_path, 2)
    on_ranks(4, goes_on, tmp_path, 4)


def takes_over_whole_state(group, how):
    model, optimizer = unsharded(2)
    saved = copy.deepcopy(optimizer.state_dict())
    with twinmem.manage(model, optimizer, DEVICE, process_group=group):
        if how == "the whole state dict":
            optimizer.load_state_dict(saved)
        elif how == "its own state dict":
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        train(model, optimizer, [2])
    train(model, optimizer, [3])
    assert_same_bits(snapshot(model, optimizer), snapshot(*unsharded(4)))


@pytest.mark.parametrize("how", ["as it is", "the whole state dict", "its own state dict"])
def test_state_goes_into_shares_and_back(how):
    on_ranks(2, takes_over_whole_state, how)


def shares_inside_blocks(group, folder, kind, whole_blocks):
    expected_model, expected = unsharded(2)
    saved = copy.deepcopy(expected.state_dict())
    wide = AdamW(expected_model.parameters())
    wide.load_state_dict(saved)

    for load in ("checkpoint", "state dict"):
        model = copy.deepcopy(expected_model)
        sharding = twinmem.Sharding(whole_blocks=whole_blocks)
        with twinmem.manage(model, device=DEVICE, process_group=group, sharding=sharding) as rt:
            optimizer = kind(model.parameters())
            rt.load(folder) if load == "checkpoint" else optimizer.load_state_dict(saved)
            coded = "exp_avg_codes" in optimizer.state_dict()["state"][3]
        assert coded == (kind is AdamW8bit and whole_blocks)
        if kind is AdamW:
            assert_same_bits(snapshot(model, optimizer), snapshot(expected_model, wide))


@pytest.mark.parametrize(
    ("kind", "whole_blocks"), [(AdamW, False), (AdamW8bit, False), (AdamW8bit, True)]
)
def test_a_share_that_starts_inside_a_block_gets_fp32_state(tmp_path, kind, whole_blocks):
    goes_on(None, tmp_path, 0)
    on_ranks(2, shares_inside_blocks, tmp_path, kind, whole_blocks)
