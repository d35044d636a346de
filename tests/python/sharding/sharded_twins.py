"""A sharded model beside a plain one that sees the batches of all ranks."""

import torch
from torch import nn

import twinmem
from support import DEVICE, TORCH_DEVICE

WORDS, WIDTH, ROWS = 53, 37, 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 61)
        self.down = nn.Linear(61, WIDTH)
        self.gate = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return x + self.gate * self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    """No size divides by 2, 3 or 4. The head is tied, and one weight is a scalar."""

    def __init__(self, layers=6, checkpointing=None):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight
        self.checkpointing = checkpointing

    def forward(self, tokens, path=None):
        x = self.embed(tokens)
        for index in range(len(self.blocks)) if path is None else path:
            if self.checkpointing is None:
                x = self.blocks[index](x)
            else:
                reentrant = self.checkpointing == "reentrant"
                x = torch.utils.checkpoint.checkpoint(
                    self.blocks[index], x, use_reentrant=reentrant
                )
        return nn.functional.cross_entropy(self.head(x).float(), tokens.roll(1))


def net(**options):
    torch.manual_seed(0)
    return Net(**options)


def tokens(step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randint(WORDS, (ROWS,), generator=generator).to(TORCH_DEVICE)


def loss_of(model, step, rank):
    return model(tokens(step, rank))


def sgd(weights):
    return torch.optim.SGD(weights, lr=0.1, momentum=0.9, weight_decay=0.01)


def adamw(weights, **options):
    return torch.optim.AdamW(weights, lr=0.003, eps=1e-4, **options)


def tight_limit(model, group):
    """Holds a few chunks, and less than a rank's weights and gradients."""
    return sum(weight.nbytes for weight in model.parameters()) * 4 // 10


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)


class Twins:
    def __init__(self, group, make_model=net, make_optimizer=sgd, limit=tight_limit, **options):
        self.group, self.rank, self.ranks = group, group.rank(), group.size()
        self.plain = make_model().to(TORCH_DEVICE)
        self.plain_optimizer = make_optimizer(self.plain.parameters())
        self.model = make_model()
        self.optimizer = make_optimizer(self.model.parameters())
        self.rt = twinmem.manage(
            self.model,
            self.optimizer,
            device=DEVICE,
            model_data_limit=limit(self.model, group) if callable(limit) else limit,
            process_group=group,
            **options,
        )

    def backward(self, step, loss=loss_of):
        loss(self.model, step, self.rank).backward()
        self.plain_backward(step, loss)

    def plain_backward(self, step, loss=loss_of):
        (sum(loss(self.plain, step, rank) for rank in range(self.ranks)) / self.ranks).backward()

    def zero_grad(self):
        self.optimizer.zero_grad()
        self.plain_optimizer.zero_grad()

    def step(self):
        self.optimizer.step()
        self.plain_optimizer.step()

    def train(self, steps=3, loss=loss_of, first=0):
        for step in range(first, first + steps):
            self.zero_grad()
            self.backward(step, loss)
            norms = [
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                for model in (self.model, self.plain)
            ]
            assert_close(*norms)
            self.step()

    def check_gradients(self):
        gradients = {
            name: self.rt.whole_gradient(weight) for name, weight in self.model.named_parameters()
        }
        assert_close(gradients, {name: w.grad for name, w in self.plain.named_parameters()})

    def check_weights(self):
        assert_close(self.rt.whole_state_dict(None), self.plain.state_dict())

    def close_and_check(self):
        """After `close`, all must be as in the plain model: gradients and optimizer state too."""
        self.rt.close()
        assert_close(self.model.state_dict(), self.plain.state_dict())
        for weight, plain in zip(self.model.parameters(), self.plain.parameters(), strict=True):
            assert_close(weight.grad, plain.grad)
            assert_close(self.optimizer.state.get(weight), self.plain_optimizer.state.get(plain))
