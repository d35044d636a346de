"""twinmem's AdamW resumes exactly, in whatever order and way its state and the weights arrive."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import twinmem
from support import TORCH_DEVICE, assert_same_bits, mlp, mlp_loss, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def train(model, optimizer, seed):
    torch.manual_seed(seed)
    for _ in range(3):
        with torch.no_grad():
            model[0][0].weight.clamp_(-0.1, 0.1)
        optimizer.scale_loss(mlp_loss(model)).backward()
        optimizer.step()
        optimizer.zero_grad()


def weights_first(old, new, _folder):
    for source, target in zip(old, new, strict=True):
        target.load_state_dict(copy.deepcopy(source.state_dict()))


def state_first(old, new, folder):
    weights_first(old[::-1], new[::-1], folder)


def state_first_then_each_block(old, new, _folder):
    new[1].load_state_dict(copy.deepcopy(old[1].state_dict()))
    for source, target in zip(old[0], new[0], strict=True):
        target.load_state_dict(source.state_dict())


def through_dcp(old, new, folder, **options):
    options = StateDictOptions(**options)
    dcp.save(
        dict(zip("mo", get_state_dict(*old, options=options), strict=True)), checkpoint_id=folder
    )
    weights, state = get_state_dict(*new, options=options)
    dcp.load(both := {"m": weights, "o": state}, checkpoint_id=folder)
    set_state_dict(*new, model_state_dict=both["m"], optim_state_dict=both["o"], options=options)


def through_flat_dcp(old, new, folder):
    through_dcp(old, new, folder, flatten_optimizer_state_dict=True)


def test_state_that_was_read_before_follows_a_write_to_its_weight(device):
    model = mlp(1).bfloat16()
    optimizer, weight = twinmem.optim.AdamW(model.parameters()), model[0][0].weight
    with twinmem.manage(model, optimizer, device):
        train(model, optimizer, seed=1)
        assert optimizer.state[weight]["remainder"].any()
        with torch.no_grad():
            weight.fill_(3)
        assert not optimizer.state[weight]["remainder"].any()
        train(model, optimizer, seed=1)
        assert optimizer.state[weight]["remainder"].any()
        weight.data = torch.full_like(weight, 5)
        assert not optimizer.state[weight]["remainder"].any()


@pytest.mark.parametrize("managed", [True, False])
@pytest.mark.parametrize(
    "resume",
    [weights_first, state_first, state_first_then_each_block, through_dcp, through_flat_dcp],
)
def test_masters_and_loss_scale_resume_exactly(device, resume, managed, tmp_path):
    runs, runtimes = [], []
    for _ in range(2):
        model = mlp(3).to(TORCH_DEVICE, torch.bfloat16)
        optimizer = twinmem.optim.AdamW(
            model.parameters(), loss_scale="dynamic", loss_scale_growth_interval=2
        )
        if managed:
            runtimes.append(twinmem.manage(model, optimizer, device, model_data_limit=60_000))
        runs.append((model, optimizer))
    train(*runs[0], seed=1)
    resume(*runs, tmp_path)
    assert runs[1][1].loss_scale == 2 * 65536
    for run in runs:
        train(*run, seed=2)
    assert_same_bits(snapshot(*runs[1]), snapshot(*runs[0]))
    assert runs[1][1].loss_scale == 8 * 65536
    for runtime in runtimes:
        runtime.close()
