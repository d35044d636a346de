"""What each version stored of twinmem's optimizers resumes with the bits it then went on with."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import twinmem
from support import TORCH_DEVICE

DATA = Path(__file__).parents[2] / "data"


def from_checkpoint(_model, _optimizer, rt):
    rt.load(DATA / "checkpoint-v1-adamw")


def from_state_dict(model, optimizer, _rt):
    saved = torch.load(DATA / "adamw-state-dict-v1.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])


def from_pickle(model, optimizer, _rt):
    saved_model, saved_optimizer = torch.load(DATA / "adamw-pickle-v1.pt", weights_only=False)
    assert saved_optimizer._step_options == optimizer._step_options
    model.load_state_dict(saved_model.state_dict())
    optimizer.load_state_dict(saved_optimizer.state_dict())


@pytest.mark.parametrize("resume", [from_checkpoint, from_state_dict, from_pickle])
def test_adamw_of_version_1_resumes(device, resume):
    model = nn.Linear(2, 1).bfloat16()
    optimizer = twinmem.optim.AdamW(
        model.parameters(),
        lr=0.5,
        max_grad_norm=1.0,
        loss_scale="dynamic",
        loss_scale_growth_interval=2,
    )
    with twinmem.manage(model, optimizer, device) as rt:
        resume(model, optimizer, rt)
        inputs = torch.tensor([[1.0, -3.0]]).to(rt.device, torch.bfloat16)
        optimizer.scale_loss(model(inputs).float().sum()).backward()
        optimizer.step()
        assert [optimizer.master_weight(weight).tolist() for weight in model.parameters()] == [
            [[0.9959600567817688, 2.0039196014404297]],
            [0.49598008394241333],
        ]
        assert optimizer.loss_scale == 262144
        assert optimizer.state[model.bias]["step"] == 4


def test_members_and_tensor_subclasses_of_version_1_load(device):
    model, average = nn.Module(), [torch.zeros(2)]
    model.pair = nn.Parameter(TwoTensor(torch.zeros(2), torch.zeros(2)), requires_grad=False)
    with twinmem.manage(model, device=device) as rt:
        rt.manage_tensors(average, name="ema")
        pair, dtype = rt.load(DATA / "checkpoint-v1-members")
    loaded = (model.pair.a, model.pair.b, average[0], pair.a, pair.b)
    assert [each.tolist() for each in loaded] == [[value] * 2 for value in range(1, 6)]
    assert dtype is torch.bfloat16


def test_8_bit_state_of_version_1_resumes():
    saved = torch.load(DATA / "adamw8bit-state-dict-v1.pt")
    weight = nn.Parameter(saved["weight"].to(TORCH_DEVICE))
    optimizer = twinmem.optim.AdamW8bit([weight])
    optimizer.load_state_dict(saved["optimizer"])
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    master = optimizer.master_weight(weight)
    assert master[[0, 1, 4095]].tolist() == [
        -0.96160888671875,
        -0.9625091552734375,
        0.9925079345703125,
    ]
    assert master.view(torch.int32).sum() == -103129689344
    sums = [part.long().sum().item() for part in optimizer.state[weight].values()]
    assert sums == [4, 243394, 474887, 31237866128, 4051]
