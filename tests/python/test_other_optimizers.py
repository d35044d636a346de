"""Stock and unknown optimizers, each beside plain PyTorch."""

import itertools

import pytest
import torch

from support import TORCH_DEVICE, WIDTH, mlp, mlp_loss, train
from twins import assert_like_plain, sgd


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
    assert_like_plain(
        device, run, optimizer=lambda m: torch.optim.LBFGS(m.parameters(), max_iter=3)
    )
