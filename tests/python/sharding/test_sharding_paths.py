"""Ranks that take different paths, fail or die."""

import datetime
import functools
import os
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist

import twinmem
from ranks import PATIENCE_SECONDS, World, on_ranks
from sharded_twins import Twins, adamw, assert_close, loss_of, net, tokens


def on_a_random_path(model, step, rank):
    """Some blocks run twice, some on one rank only, and the last on none."""
    chance = random.Random(100 * step + rank)
    return model(tokens(step, rank), path=chance.choices(range(5), k=chance.randrange(6)))


def diverges(group, checkpointing, keep_gathered):
    sharding = twinmem.Sharding(keep_gathered=keep_gathered, chunk_size=12_000)
    twins = Twins(
        group, functools.partial(net, checkpointing=checkpointing), adamw, sharding=sharding
    )

    def loss(model, step, rank):
        value = on_a_random_path(model, step, rank)
        if model is twins.model:
            # A collective of the user's, which no rank may reach while another needs a gather.
            dist.all_reduce(value.detach().clone(), group=group)
        return value

    twins.train(5, loss)
    assert twins.model.blocks[5].up.weight.grad is None
    twins.close_and_check()


@pytest.mark.parametrize(
    ("ranks", "checkpointing", "keep_gathered"),
    [(2, None, False), (2, "reentrant", False), (3, "plain", False), (4, None, True)],
)
def test_different_paths_give_the_right_gradients(ranks, checkpointing, keep_gathered):
    on_ranks(ranks, diverges, checkpointing, keep_gathered)


def evaluates_alone(group):
    twins = Twins(group)
    twins.train(1)
    with torch.no_grad():
        for step in range(2 * twins.rank):
            assert_close(loss_of(twins.model, step, 0), loss_of(twins.plain, step, 0))
    twins.rt.barrier()
    twins.train(1)
    twins.close_and_check()


def test_ranks_may_run_unequal_numbers_of_forwards():
    on_ranks(2, evaluates_alone)


def parts_ways(group):
    twins = Twins(group)
    twins.backward(0)

    def extra_backward():
        twins.model(tokens(1, 1), path=[3]).backward()

    def write():
        twins.model.blocks[4].up.bias.data.zero_()

    for alone, what in (
        (extra_backward, r"ending a backward pass \(last in embed.weight\)"),
        (write, r"writing blocks.4.up.bias"),
        (twins.model.embed.weight.grad.norm, r"taking the norm of the gradient of embed.weight"),
    ):
        with pytest.raises(twinmem.StateError, match=f"rank 0 is stepping.*rank 1 is {what}"):
            (twins.optimizer.step, alone)[twins.rank]()
    twins.train(2)
    twins.close_and_check()


def test_ranks_that_part_ways_all_get_an_error_and_can_go_on():
    on_ranks(2, parts_ways)


def fails_in_backward(group, failing):
    def refuse(_gradient):
        raise ValueError("a bad batch")

    def spoil(_module, _inputs, output):
        output.register_hook(refuse)

    twins = Twins(group)
    twins.train(1)
    if twins.rank in failing:
        hook = twins.model.blocks[1].register_forward_hook(spoil)
        with pytest.raises(ValueError, match="a bad batch"):
            loss_of(twins.model, 5, twins.rank).backward()
        hook.remove()
    if len(failing) < twins.ranks:
        with pytest.raises(twinmem.StateError, match="failed on rank 1 alone"):
            loss_of(twins.model, 5, twins.rank).backward()
    twins.train(2)
    twins.close_and_check()


@pytest.mark.parametrize("failing", [(1,), (0, 1)])
def test_a_failed_backward_leaves_no_trace_in_the_sum(failing):
    on_ranks(2, fails_in_backward, failing)


def outlives_a_rank(group, fate):
    twins = Twins(group)
    twins.train(1)
    twins.rt.barrier()
    if twins.rank == 1:
        if fate == "dies":
            hook = twins.model.blocks[3].register_forward_pre_hook
            hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            twins.train(1)
        time.sleep(PATIENCE_SECONDS)
    group._get_backend(torch.device("cpu"))._set_default_timeout(datetime.timedelta(seconds=1))
    # Gloo may notice the closed connection first.
    message = "rank 1 did not answer" if fate == "stays away" else "rank 1 did not|rank has died"
    with pytest.raises(twinmem.StateError, match=message):
        twins.train(1)
    with pytest.raises(twinmem.StateError, match="restart them from the last checkpoint"):
        twins.optimizer.step()
    twins.rt.close(gather=False)


@pytest.mark.emulated
@pytest.mark.parametrize("fate", ["dies", "stays away"])
def test_a_missing_rank_is_an_error_within_the_timeout(fate):
    World(2).run(2, outlives_a_rank, fate, dying=[1])
