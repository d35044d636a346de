"""The `state` of twinmem's Adam behaves as that of a stock optimizer."""

import copy
import io
from collections import defaultdict

import pytest
import torch

import twinmem
from support import TORCH_DEVICE, assert_same_bits, mlp, snapshot, weight_bytes
from twinmem.optim import AdamW
from twins import steps


@pytest.fixture(params=["stock", "alone", "managed"])
def trained(request, device):
    """A model and its optimizer after two steps. The stock one shows that a test asks no more."""
    model = mlp().to(TORCH_DEVICE)
    optimizer = (torch.optim.AdamW if request.param == "stock" else AdamW)(model.parameters())
    runtime = request.param == "managed" and twinmem.manage(
        model, optimizer, device, model_data_limit=weight_bytes(model) // 2
    )
    steps(model, optimizer)
    yield model, optimizer
    if runtime:
        runtime.close()


def test_the_users_own_keys_stay(trained):
    model, optimizer = trained
    weight = model[0][0].weight
    optimizer.state[weight]["slow"] = slow = weight.detach().clone()
    optimizer.state["count"] = 7
    steps(model, optimizer)
    assert optimizer.state[weight]["slow"] is slow
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.state.clear()
    steps(model, optimizer)
    optimizer.load_state_dict(saved)
    steps(model, optimizer)
    assert torch.equal(optimizer.state[weight]["slow"], slow)
    assert (optimizer.state["count"], optimizer.state[weight]["step"]) == (7, 6)


def test_dicts_that_are_kept_stay_live(trained):
    model, optimizer = trained
    weight = model[0][0].weight
    state, own = optimizer.state, optimizer.state[weight]
    steps(model, optimizer)
    assert dict(own)["step"] == 4
    steps(model, optimizer)
    assert (own | {})["step"] == 6
    steps(model, optimizer)
    own["step"].fill_(10)
    steps(model, optimizer)
    assert state[weight]["step"] == 12
    steps(model, optimizer)
    state.clear()
    steps(model, optimizer)
    assert optimizer.state[weight]["step"] == 2


def test_a_new_state_that_takes_over_entries_of_the_old(trained):
    model, optimizer = trained
    kept, dropped, old = model[0][0].weight, model[1][0].weight, optimizer.state
    steps(model, optimizer)
    optimizer.state = new = defaultdict(dict)
    new[kept] = old[kept]
    steps(model, optimizer, 1)
    assert [optimizer.state[weight]["step"] for weight in (kept, dropped)] == [5, 1]


def test_two_weights_trade_their_state(trained):
    model, optimizer = trained
    first, second, state = model[0][0].weight, model[1][0].weight, optimizer.state
    expected = [state[weight]["exp_avg"].clone() for weight in (second, first)]
    state[first], state[second] = state[second], state[first]
    saved = optimizer.state_dict()["state"]
    assert all(map(torch.equal, [saved[0]["exp_avg"], saved[4]["exp_avg"]], expected))


def test_data_assigned_to_a_moment(trained):
    model, optimizer = trained
    moment = optimizer.state[model[0][0].weight]["exp_avg"]
    moment.data = torch.ones_like(moment)
    assert optimizer.state_dict()["state"][0]["exp_avg"].eq(1).all()


def test_the_state_opens_without_twinmem(trained):
    model, optimizer = trained
    for saved in (optimizer.state[model[0][0].weight], optimizer.state_dict()["state"][0]):
        file = io.BytesIO()
        torch.save(saved, file)
        file.seek(0)
        assert torch.load(file, weights_only=True)["step"] == 2
    assert type(copy.deepcopy(optimizer.state)) is defaultdict


def test_moments_grow_with_their_weight(trained):
    model, optimizer = trained
    optimizer.zero_grad()
    model[-1][1] = torch.nn.Identity()
    for weight in model[-1][0].parameters():
        state = optimizer.state[weight]
        weight.data = torch.cat([weight.data, weight.data[:8]])
        state |= {key: torch.cat([state[key], state[key][:8]]) for key in ("exp_avg", "exp_avg_sq")}
    steps(model, optimizer)
    assert (state["step"], len(state["exp_avg"])) == (4, 72)


def test_a_loaded_adam_leaves_the_decay_decoupled_and_shares_nothing(trained):
    model, optimizer = trained
    saved = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.5)).state_dict()
    optimizer.load_state_dict(saved)
    optimizer.param_groups[0]["lr"].mul_(0.5)
    assert optimizer.param_groups[0]["decoupled_weight_decay"]
    assert saved["param_groups"][0]["lr"] == 0.5


def test_setstate_on_an_optimizer_in_use(trained):
    model, optimizer = trained
    optimizer.__setstate__({"state": defaultdict(dict)})
    steps(model, optimizer, 1)
    assert optimizer.state[model[0][0].weight]["step"] == 1


def test_dicts_that_are_kept_do_not_bring_updates_forward(device):
    model = mlp()
    optimizer = AdamW(model.parameters(), cpu_share=0)
    with twinmem.manage(model, optimizer, device, model_data_limit=weight_bytes(model) // 2) as rt:
        steps(model, optimizer)
        kept = optimizer.state[model[0][0].weight]
        steps(model, optimizer, 1)
        before = rt.cpu_gpu_move_volume
        assert kept["step"] == 3
        assert rt.cpu_gpu_move_volume - before > weight_bytes(model)


def test_an_old_optimizer_of_a_resized_weight_is_in_nobodys_way(device, tmp_path):
    model = mlp().append(torch.nn.Linear(64, 8))
    old = AdamW(model.parameters())
    with twinmem.manage(model, old, device) as rt:
        steps(model, old)
        old.zero_grad()
        for weight in model[-1].parameters():
            weight.data = torch.cat([weight.data, weight.data])
        new = AdamW(model.parameters())
        for _ in range(2):
            steps(model, new)
            rt.save(tmp_path)
        expected = snapshot(model, new)
    assert_same_bits(snapshot(model, new), expected)


def test_the_master_of_a_weight_that_was_zeroed_unseen_is_a_number():
    model = mlp().to(TORCH_DEVICE, torch.bfloat16)
    optimizer = AdamW(model.parameters())
    steps(model, optimizer)
    model[0][0].weight.data.zero_()
    assert optimizer.master_weight(model[0][0].weight).abs().max() < 1e-37


def low_bit_optimizer(library, name):
    """A model, and a library's optimizer that has stepped it once."""
    model = mlp(2).to(TORCH_DEVICE)
    optimizer = getattr(pytest.importorskip(f"{library}.optim"), name)(model.parameters())
    with torch.compiler.set_stance("force_eager"):
        steps(model, optimizer, 1)
    return model, optimizer


@pytest.mark.parametrize("kind", [AdamW, twinmem.optim.AdamW8bit])
@pytest.mark.parametrize(
    ("library", "name", "words"),
    [
        ("torchao", "AdamW8bit", "exp_avg is of the class OptimState8bit"),
        ("torchao", "AdamW4bit", "exp_avg is of the class OptimState4bit"),
        ("bitsandbytes", "AdamW8bit", "is from an optimizer of bitsandbytes"),
    ],
)
def test_another_librarys_low_bit_state_is_refused(device, kind, library, name, words):
    model, other = low_bit_optimizer(library, name)
    with twinmem.manage(model, optimizer := kind(model.parameters(), lr=0.5), device):
        steps(model, optimizer)
        before = snapshot(model, optimizer)
        with pytest.raises(twinmem.InvalidArgumentError, match=words):
            optimizer.load_state_dict(other.state_dict())
        assert_same_bits(snapshot(model, optimizer), before)
        assert optimizer.param_groups[0]["lr"] == 0.5


def test_low_bit_state_that_is_assigned_is_refused():
    model, other = low_bit_optimizer("torchao", "AdamW8bit")
    optimizer, weight = AdamW(model.parameters()), model[1][0].weight
    steps(model, optimizer)
    before, own = snapshot(model, optimizer), optimizer.state[weight]["exp_avg"]
    optimizer.state[weight]["exp_avg"] = other.state[weight]["exp_avg"]
    with pytest.raises(twinmem.InvalidArgumentError, match="of the class OptimState8bit"):
        optimizer.step()
    optimizer.state[weight]["exp_avg"] = own
    assert_same_bits(snapshot(model, optimizer), before)
