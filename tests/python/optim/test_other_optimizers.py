"""Stock and unknown optimizers, each beside plain PyTorch."""

import collections
import contextlib
import itertools

import pytest
import torch

import twinmem
from ranks import on_ranks
from support import (
    DEVICE,
    TORCH_DEVICE,
    WIDTH,
    assert_same_bits,
    mlp,
    mlp_loss,
    snapshot,
    train,
    weight_bytes,
)
from twins import adamw, assert_like_plain, deferred_adamw, sgd, steps


class Lion(torch.optim.Optimizer):
    """An optimizer that twinmem knows nothing about, with ops on the whole model."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 1e-2})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            weights = group["params"]
            gradients = [weight.grad for weight in weights]
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["mean"] = torch.zeros_like(weight)
            means = [self.state[weight]["mean"] for weight in weights]
            signs = torch._foreach_sign(torch._foreach_lerp(means, gradients, 0.1))
            torch._foreach_add_(weights, signs, alpha=-group["lr"])
            torch._foreach_lerp_(means, gradients, 0.01)


def stock(name, **options):
    def make(model):
        return getattr(torch.optim, name)(model.parameters(), lr=1e-2, **options)

    return pytest.param(make, id="-".join([name, *options]))


STOCK = ["ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "Rprop"]


@pytest.mark.parametrize(
    "optimizer",
    [
        *itertools.chain(*((stock(name), stock(name, foreach=True)) for name in STOCK)),
        stock("AdamW", amsgrad=True, foreach=True),
        stock("AdamW", fused=True),
        stock("RMSprop", momentum=0.5, centered=True, foreach=True),
        stock("SGD", momentum=0.9, nesterov=True, foreach=True),
        stock("SGD", momentum=0.9, fused=True),
        pytest.param(lambda model: Lion(model.parameters()), id="unknown"),
    ],
)
def test_any_optimizer(device, optimizer):
    assert_like_plain(
        device, lambda m, o, _: train(m, o, mlp_loss, 3), "least", lambda: mlp(4), optimizer
    )


def test_an_optimizer_with_a_closure(device):
    def run(model, optimizer, _):
        inputs = torch.randn(8, WIDTH).to(TORCH_DEVICE)

        def closure():
            optimizer.zero_grad()
            loss = model(inputs).square().mean()
            loss.backward()
            return loss

        return [optimizer.step(closure) for _ in range(2)]

    assert_like_plain(device, run, optimizer=sgd)
    # It joins all gradients in one op.
    limit = weight_bytes(mlp())
    assert_like_plain(
        device, run, limit, optimizer=lambda m: torch.optim.LBFGS(m.parameters(), max_iter=3)
    )


@pytest.mark.parametrize("make", [adamw, deferred_adamw])
def test_a_replaced_optimizer_is_let_go(device, make, tmp_path):
    def phases(model, optimizer, rt):
        for _ in range(3):
            optimizer = make(model)
            rt.manage_optimizer(optimizer)
            steps(model, optimizer, 3)
        yield from snapshot(model, optimizer).values()

    assert_like_plain(device, phases, optimizer=make)
    model = mlp()
    with twinmem.manage(model, device=device) as rt:
        list(phases(model, None, rt))
        assert len(rt.history) == 9
        assert rt.model_bytes("host") + rt.model_bytes() == 4 * weight_bytes(model)
        rt.save(tmp_path)
    model = mlp()
    optimizer = make(model)
    with twinmem.manage(model, optimizer, device) as rt:
        rt.load(tmp_path)
        assert optimizer.state[model[0][0].weight]["step"] == 3


@contextlib.contextmanager
def two_phases(device):
    """Two steps with one optimizer, then three with another, while both are kept."""
    model = mlp()
    first, second = adamw(model), adamw(model)
    with twinmem.manage(model, first, device) as rt:
        steps(model, first)
        rt.manage_optimizer(second)
        steps(model, second, 3)
        yield model, rt


def test_a_checkpoint_may_hold_optimizers_that_have_been_dropped(device, tmp_path):
    with two_phases(device) as (model, rt):
        rt.save(tmp_path)
    with twinmem.manage(model, adamw(model), device) as rt:
        rt.manage_optimizer(second := adamw(model))
        rt.load(tmp_path)
        assert second.state[model[0][0].weight]["step"] == 3


def test_state_that_is_no_plain_data_stays_out_of_a_checkpoint(device, tmp_path):
    model = mlp()
    optimizer = adamw(model)
    optimizer.state |= {"count": 1, "generator": (generator := torch.Generator())}
    with twinmem.manage(model, optimizer, device) as rt:
        with pytest.warns(match="left out.*generator"):
            rt.save(tmp_path)
        optimizer.state["count"] = 2
        rt.load(tmp_path)
    assert optimizer.state == {"count": 1, "generator": generator}


def phases_on_shares(group):
    model, held = mlp(), []
    with twinmem.manage(model, device=DEVICE, process_group=group) as rt:
        for _ in range(3):
            optimizer = deferred_adamw(model)
            steps(model, optimizer)
            optimizer.flush()
            held.append(rt.model_bytes("host") + rt.model_bytes())
    return held


def test_a_replaced_optimizer_is_let_go_on_every_rank():
    assert all(held[0] == held[2] for held in on_ranks(2, phases_on_shares))


def test_an_iteration_does_not_wait_for_an_optimizer_that_was_superseded(device):
    with two_phases(device) as (_, rt):
        assert len(rt.history) == 5


class Lookahead(torch.optim.Optimizer):
    """As such wrappers are often written, it never calls the constructor of its base class."""

    def __init__(self, inner, attribute):
        vars(self)[attribute] = inner
        self.attribute, self.state = attribute, collections.defaultdict(dict)
        self.param_groups, self.defaults = inner.param_groups, inner.defaults

    def zero_grad(self):
        vars(self)[self.attribute].zero_grad()

    @torch.no_grad()
    def step(self):
        vars(self)[self.attribute].step()
        self.state["count"] = self.state.get("count", 0) + 1
        for weight in self.param_groups[0]["params"] if self.state["count"] % 2 else ():
            slow = self.state[weight].setdefault("slow", weight.clone())
            weight.copy_(slow.lerp_(weight, 0.5))


@pytest.mark.parametrize("make", [adamw, deferred_adamw])
@pytest.mark.parametrize("attribute", ["optimizer", "base_optimizer"])
def test_a_wrapper_and_what_it_wraps_resume_exactly(device, make, attribute, tmp_path):
    def run(resumes):
        model = mlp()
        optimizer = Lookahead(make(model), attribute)
        with twinmem.manage(model, optimizer, device, model_data_limit=weight_bytes(model)) as rt:
            if resumes:
                rt.load(tmp_path)
            else:
                steps(model, optimizer, 3)
                rt.save(tmp_path)
            steps(model, optimizer, 3)
            return snapshot(model, optimizer)

    expected = run(resumes=False)
    assert_same_bits(run(resumes=True), expected)


def test_state_that_bitsandbytes_loads_is_managed_at_once(device):
    """Its `load_state_dict` calls no hook, and by default puts all the state on the device."""
    moves = []

    class Watched(pytest.importorskip("bitsandbytes.optim").AdamW8bit):
        def load_state_dict(self, state_dict, move_to_device=True):
            moves.append(move_to_device)
            super().load_state_dict(state_dict, move_to_device)

    model = mlp(2).to(TORCH_DEVICE)
    steps(model, plain := Watched(model.parameters()))
    optimizer = Watched(model.parameters())
    with twinmem.manage(model, optimizer, device) as rt:
        optimizer.load_state_dict(plain.state_dict())
        assert all(rt._core.holds(optimizer.state[w]["state1"]) for w in model.parameters())
        assert_same_bits(snapshot(model, optimizer), snapshot(model, plain))
    optimizer.load_state_dict(plain.state_dict())
    assert moves == [False, True]
