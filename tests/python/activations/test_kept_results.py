"""Results are kept for a recomputation only where that gives the same bits."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import twinmem
from support import ON_GPU, TORCH_DEVICE, WIDTH, assert_same_bits, free_leftovers, mlp_loss
from twins import assert_like_plain, outcome, plain_outcome, sgd, steps

either_kind = pytest.mark.parametrize("reentrant", [False, True])


class Block(nn.Module):
    def __init__(self, middle, width=WIDTH, **options):
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.middle, self.options = middle, options

    def inner(self, inputs):
        return self.second(self.middle(self.first(inputs))).tanh()

    def forward(self, inputs):
        return inputs + checkpoint(self.inner, inputs, **self.options)


def network(middle=nn.GELU, reentrant=False, width=WIDTH, count=3, **options):
    torch.manual_seed(0)
    blocks = (Block(middle(), width, use_reentrant=reentrant, **options) for _ in range(count))
    return nn.Sequential(nn.Linear(width, width), *blocks)


def four_steps(model, optimizer, _):
    steps(model, optimizer, 4)


def kept_per_block(device, build, run=four_steps):
    """How many results of one layer's size the last iteration was handed back for each block."""
    rt = assert_like_plain(device, run, "activations", build, sgd)
    return rt.last_iteration.kept_bytes / (8 * WIDTH * 4) / 3


@either_kind
def test_both_products_of_each_block_are_kept(device, reentrant):
    assert kept_per_block(device, lambda: network(reentrant=reentrant)) == 2


@either_kind
def test_dropout_draws_the_same_numbers(device, reentrant):
    assert kept_per_block(device, lambda: network(nn.Dropout, reentrant)) == 2


@either_kind
def test_dropout_that_is_not_repeated_keeps_nothing(device, reentrant):
    def build():
        return network(nn.Dropout, reentrant, preserve_rng_state=False)

    assert kept_per_block(device, build) == 0


@either_kind
def test_a_result_that_is_overwritten_unseen_is_kept_as_it_was(device, reentrant):
    class Overwrite(nn.Module):
        def forward(self, inputs):
            inputs.data.mul_(0.5)
            return inputs

    assert kept_per_block(device, lambda: network(Overwrite, reentrant)) == 2


@either_kind
def test_a_region_that_changes_each_time_keeps_only_what_comes_before(device, reentrant):
    class Counting(nn.Module):
        calls = 0

        def forward(self, inputs):
            self.calls += 1
            return inputs * (1 + self.calls / 100)

    assert kept_per_block(device, lambda: network(Counting, reentrant)) == 1


@either_kind
def test_weights_that_change_before_backward_are_used_as_they_are_then(device, reentrant):
    def run(model, optimizer, _):
        steps(model, optimizer, 3)
        loss = mlp_loss(model)
        model[2].first.weight.data.mul_(0.5)
        loss.backward()
        optimizer.step()

    assert kept_per_block(device, lambda: network(reentrant=reentrant), run) == 0


@either_kind
def test_each_of_two_forwards_gets_its_own_results(device, reentrant):
    def run(model, optimizer, _):
        steps(model, optimizer, 2)
        for _ in range(2):
            first, second = mlp_loss(model), mlp_loss(model)
            (first + 2 * second).backward()
            optimizer.step()

    assert kept_per_block(device, lambda: network(reentrant=reentrant), run) == 4


def test_a_second_backward_computes_again(device):
    def run(model, optimizer, _):
        for _ in range(3):
            loss = mlp_loss(model)
            loss.backward(retain_graph=True)
            loss.backward()
            optimizer.step()

    assert kept_per_block(device, network, run) == 2


@either_kind
@pytest.mark.parametrize("inner", [False, True])
def test_nested_checkpoints(device, reentrant, inner):
    def build():
        return network(lambda: Block(nn.GELU(), use_reentrant=inner), reentrant)

    assert kept_per_block(device, build) >= 1


@either_kind
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_attention_is_kept_unless_it_draws_random_numbers(device, reentrant, dropout):
    class Attention(nn.Module):
        def forward(self, inputs):
            heads = inputs.view(1, 2, 8, -1)
            attended = nn.functional.scaled_dot_product_attention(
                heads, heads, heads, None, dropout
            )
            return attended.reshape(inputs.shape)

    rt = assert_like_plain(
        device, four_steps, "activations", lambda: network(Attention, reentrant), sgd
    )
    names = {tensor.name for tensor in rt.trace.tensors if tensor.saves_seconds > 0}
    # Without gradients, a GPU's kernel for fp32 leaves out a result that backward needs.
    fused = dropout == 0 and not (ON_GPU and reentrant)
    assert ("kept attention 1 of 1" in names) == fused
    assert "kept addmm 0 of 1" in names
    assert rt.trace.recomputes


class TestAtRealSizes:
    """Nothing is forced here, so the products must be large enough to be worth keeping."""

    WIDTH = 8192 if ON_GPU else 2048
    ROWS = 4096 if ON_GPU else 16
    RESULT_BYTES = 4 * WIDTH * ROWS

    def build(self):
        return network(width=self.WIDTH, count=2)

    def run(self, model, optimizer, _):
        steps(model, optimizer, 3, lambda m: mlp_loss(m, self.ROWS))

    @staticmethod
    def optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=0.01)

    def test_spare_memory_keeps_them_and_the_host_can_hold_them(self, device):
        free_leftovers()
        limit = device.allocated_bytes + 24 * 4 * self.WIDTH**2
        model = self.build()
        optimizer = self.optimizer(model)

        def run(model, optimizer, rt):
            self.run(model, optimizer, rt)
            loss = mlp_loss(model, self.ROWS)
            if isinstance(rt, twinmem.Runtime):
                assert rt.last_iteration.kept_bytes == 4 * self.RESULT_BYTES
                assert rt.last_iteration.move_volume == 0
                rt.suspend()
            loss.backward()
            optimizer.step()

        expected = plain_outcome(run, self.build, self.optimizer)
        with twinmem.manage(model, optimizer, device, limit) as rt:
            assert_same_bits(outcome(run, model, optimizer, rt), expected)
            assert rt.last_iteration.kept_bytes == 4 * self.RESULT_BYTES

    def test_resident_keeps_nothing_and_a_dispatch_mode_sees_every_op(self, device):
        counts = []
        for mode in ("resident", "auto"):
            model = self.build()
            optimizer = self.optimizer(model)
            with twinmem.manage(model, optimizer, device, activations=mode) as rt:
                self.run(model, optimizer, rt)
                assert (rt.totals.kept_bytes > 0) == (mode == "auto")
                with FlopCounterMode(display=False) as counter:
                    mlp_loss(model, self.ROWS).backward()
                counts.append(counter.get_total_flops())
        assert counts[0] == counts[1]


@pytest.mark.emulated
def test_results_are_dropped_before_memory_runs_out():
    def run(model, optimizer, rt):
        steps(model, optimizer, 3, lambda m: mlp_loss(m, 512))
        loss = mlp_loss(model, 512)
        if isinstance(rt, twinmem.Runtime):
            assert rt.last_iteration.kept_bytes == 6 * result_bytes
            # This fits only if the results take neither the device nor the host.
            with rt.managed_device.scope():
                torch.empty(limit - 4 * result_bytes, dtype=torch.uint8, device=TORCH_DEVICE)
        loss.backward()
        optimizer.step()

    result_bytes = 512 * WIDTH * 4
    limit = 32 * result_bytes
    model = network()
    optimizer = sgd(model)
    with twinmem.manage(model, optimizer, "emulated", limit, host_limit=6 * result_bytes) as rt:
        rt._core.stress_activations()
        assert_same_bits(outcome(run, model, optimizer, rt), plain_outcome(run, network, sgd))
        assert rt.last_iteration.kept_bytes < 6 * result_bytes
