"""Sharded training against one plain process on the joined batch."""

import contextlib
import copy
import functools
import math
import os
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch import nn

import twinmem
from ranks import World, on_ranks
from sharded_twins import Twins, adamw, assert_close, loss_of, net, sgd, tight_limit, tokens
from support import DEVICE, TORCH_DEVICE, assert_same_bits, weight_bytes
from twins import EvictAll, stressed

OPTIMIZERS = {
    "sgd": sgd,
    "adamw": adamw,
    "foreach": functools.partial(adamw, foreach=True),
    "fused": functools.partial(adamw, fused=True),
    "adagrad": functools.partial(torch.optim.Adagrad, lr=0.01, initial_accumulator_value=0.1),
}


def matches_plain(group, optimizer):
    twins = Twins(group, make_optimizer=OPTIMIZERS[optimizer])
    twins.train()
    assert twins.rt.last_iteration.evictions > 0
    assert twins.rt.last_iteration.steady
    assert twins.rt.totals.peak_model_bytes <= tight_limit(twins.plain, group)
    twins.close_and_check()


@pytest.mark.parametrize(
    ("ranks", "optimizer"),
    [(ranks, name) for ranks in (1, 2, 3, 4) for name in ("sgd", "adamw")]
    + [(2, "foreach"), (2, "fused"), (2, "adagrad")],
)
def test_ranks_match_one_process(ranks, optimizer):
    on_ranks(ranks, matches_plain, optimizer)


def same_bits_under_limits(group):
    results = []
    tight = tight_limit(net(), group)
    limits = [(None, "auto"), (tight, "auto"), (tight, "cpu"), (tight * (1 + group.rank()), "lru")]
    for limit, policy in limits:
        twins = Twins(group, make_optimizer=adamw, limit=limit, policy=policy)
        twins.rt.managed_device.inject_delays(1e-4 if policy == "lru" else 0, seed=group.rank())
        twins.train(2)
        twins.rt.managed_device.inject_delays(0)
        assert (twins.rt.totals.evictions > 0) == (limit is not None) or limit > tight
        results.append(twins.rt.whole_state_dict(None))
        twins.rt.close(gather=False)
    for result in results[1:]:
        assert_same_bits(result, results[0])


@pytest.mark.parametrize("ranks", [2, 3])
def test_bits_do_not_depend_on_the_limit(ranks):
    on_ranks(ranks, same_bits_under_limits)


def counts_its_share(group):
    twins = Twins(group, make_optimizer=adamw)
    twins.train()
    rt, weights, ranks = twins.rt, weight_bytes(twins.plain), group.size()
    own, by_rank, summed = rt.rank_stats(), rt.stats_by_rank(), rt.summed_stats()
    # A weight, its gradient and two moments.
    assert summed.share_bytes == pytest.approx(4 * weights, rel=0.05)
    assert own.share_bytes == pytest.approx(4 * weights / ranks, rel=0.1)
    assert len(by_rank) == ranks == rt.ranks == rt.ranks_on_host
    assert by_rank[rt.rank].move_volume == own.move_volume == rt.last_iteration.move_volume > 0
    assert summed.move_volume == sum(stats.h2d_bytes + stats.d2h_bytes for stats in by_rank)
    assert weights <= own.reduced_bytes <= 1.05 * weights
    assert 1.5 * weights < own.gathered_bytes < 2.5 * weights
    assert rt.rank_stats(totals=True).reduced_bytes == 3 * own.reduced_bytes
    assert own.peak_chunk_bytes < 0.75 * weights
    owned = torch.tensor([len(rt.share_range(weight)) for weight in twins.model.parameters()])
    dist.all_reduce(owned, group=group)
    assert owned.tolist() == [weight.numel() for weight in twins.model.parameters()]


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_each_rank_holds_its_share_and_says_so(ranks):
    on_ranks(ranks, counts_its_share)


def nothing_moves_without_a_limit(group):
    twins = Twins(group, limit=None)
    twins.train(4)
    stats = twins.rt.rank_stats()
    assert (stats.move_volume, stats.evictions) == (0, 0)
    assert stats.gathered_bytes > 0


def test_collective_bytes_are_no_moves():
    on_ranks(2, nothing_moves_without_a_limit)


def accumulates(group, keep_gathered, sync):
    twins = Twins(group, sharding=twinmem.Sharding(keep_gathered=keep_gathered))
    for step, count in enumerate((1, 3, 2)):
        twins.zero_grad()
        for micro in range(count):
            held_back = not sync and micro < count - 1
            with twins.rt.no_sync() if held_back else contextlib.nullcontext():
                twins.backward(10 * step + micro)
        twins.step()
    stats, weights = twins.rt.rank_stats(), weight_bytes(twins.plain)
    assert round(stats.reduced_bytes / weights) == (2 if sync else 1)
    assert round(stats.gathered_bytes / weights) == (1 if keep_gathered else 4)
    twins.close_and_check()


@pytest.mark.parametrize(("keep_gathered", "sync"), [(False, True), (False, False), (True, False)])
def test_accumulation(keep_gathered, sync):
    on_ranks(2, accumulates, keep_gathered, sync)


def clears_what_is_held_back(group):
    twins = Twins(group)
    for set_to_none in (True, False):
        with twins.rt.no_sync():
            loss_of(twins.model, 7, twins.rank).backward()
        with pytest.raises(twinmem.StateError, match="outside no_sync"):
            twins.optimizer.step()
        with pytest.raises(twinmem.StateError, match="outside no_sync"):
            nn.utils.clip_grad_norm_(twins.model.parameters(), 1.0)
        twins.model.zero_grad(set_to_none)
        twins.plain.zero_grad()
        twins.backward(0)
        twins.check_gradients()


def test_gradients_held_back_are_never_lost_or_kept_by_mistake():
    on_ranks(2, clears_what_is_held_back)


def recomputes(group, kind):
    twins = Twins(group, functools.partial(net, checkpointing=kind))
    twins.train(loss=lambda model, *batch: model(tokens(*batch), path=[0, 1, 2, 1, 3, 4, 5]))
    twins.close_and_check()


@pytest.mark.parametrize("kind", ["reentrant", "plain"])
def test_activation_checkpointing_with_a_block_used_twice(kind):
    on_ranks(2, recomputes, kind)


def runs_compiled_blocks(group):
    twins = Twins(group, lambda: net(layers=3), limit=None, policy="cpu")
    for block in twins.model.blocks:
        block.forward = torch.compile(block.forward, backend="aot_eager")
    twins.train(2)
    twins.close_and_check()


def test_compiled_blocks():
    on_ranks(1, runs_compiled_blocks)


def uses_weights_outside_forward(group):
    def loss(model, step, rank):
        penalty = model.blocks[2].up.weight.t()[3:].square().sum()
        return loss_of(model, step, rank) + loss_of(model, step + 50, rank) + 0.1 * penalty

    twins = Twins(group)
    twins.train(2, loss)
    with torch.inference_mode():
        assert_close(loss_of(twins.model, 9, 0), loss_of(twins.plain, 9, 0))
    twins.train(1, loss)
    twins.close_and_check()


def test_two_forwards_a_penalty_and_inference():
    on_ranks(2, uses_weights_outside_forward)


def mixed_net():
    model = net()
    model.blocks[1].requires_grad_(False)
    model.blocks[3].up.weight.requires_grad_(False)
    model.blocks[4].gate = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))
    model.blocks[5].down.weight.data = model.blocks[5].down.weight.data.t().contiguous().t()
    model.embed.sparse = True
    model.head.weight = nn.Parameter(model.embed.weight.detach().clone())
    model.nothing = nn.Parameter(torch.empty(0))
    return model


def trains_a_mixed_model(group):
    twins = Twins(group, mixed_net)
    twins.plain.embed.sparse = False
    twins.train(2)
    for model in (twins.model, twins.plain):
        model.blocks[1].requires_grad_(True)
    twins.train(2, first=2)
    twins.close_and_check()
    assert twins.model.blocks[5].down.weight.stride() == twins.plain.blocks[5].down.weight.stride()


def test_frozen_thawed_sparse_transposed_and_mixed_dtypes():
    on_ranks(2, trains_a_mixed_model)


def takes_whole_norms(group):
    twins = Twins(group, lambda: net(layers=2), limit=None)
    twins.backward(0)
    pairs = list(zip(twins.model.parameters(), twins.plain.parameters(), strict=True))
    for order in (1.0, 2.0, 3.0, math.inf):
        for foreach in (True, False):
            norms = [
                nn.utils.get_total_norm([weight.grad for weight in weights], order, foreach=foreach)
                for weights in zip(*pairs, strict=True)
            ]
            assert_close(*norms)
    for weight, plain in pairs:
        assert_close(weight.grad.norm(), plain.grad.norm())
        assert_close(weight.grad.data.norm(0), plain.grad.norm(0))
    for model in (twins.model, twins.plain):
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
    twins.check_gradients()

    gradient = twins.model.embed.weight.grad
    for local in (torch.sum, torch.isfinite, lambda g: g.mul_(torch.ones_like(g))):
        with pytest.raises(twinmem.StateError, match=r"embed.weight.grad.*local_shares"):
            local(gradient)
    with twins.rt.local_shares():
        owned = twins.rt.share_range(twins.model.embed.weight)
        expected = twins.plain.embed.weight.grad.flatten()[owned.start : owned.stop]
        assert_close(gradient.sum(), expected.sum())


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_norms_are_global_and_nothing_is_silently_local(ranks):
    on_ranks(ranks, takes_whole_norms)


def skips_together(group, optimizer):
    twins = Twins(group, make_optimizer=OPTIMIZERS[optimizer])
    scaler = torch.amp.GradScaler(TORCH_DEVICE.type, init_scale=1024)
    for step in range(3):
        twins.zero_grad()
        scaler.scale(loss_of(twins.model, step, twins.rank)).backward()
        if step == 1:
            # It reaches a single rank's share.
            twins.model.blocks[0].gate.grad.fill_(math.inf)
        else:
            twins.plain_backward(step)
            twins.plain_optimizer.step()
        scaler.step(twins.optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    twins.check_weights()


@pytest.mark.parametrize("optimizer", ["sgd", "fused"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(optimizer):
    on_ranks(2, skips_together, optimizer)


def reads_and_writes(group):
    twins = Twins(group)
    twins.train(1)
    model, weight = twins.model, twins.model.blocks[2].up.weight
    assert (weight.shape, weight.device.type) == ((61, 37), TORCH_DEVICE.type)
    assert model.head.weight is model.embed.weight
    with pytest.raises(RuntimeError, match=r"blocks.2.up.weight is sharded.*whole_state_dict"):
        weight.data_ptr()
    with twins.rt.use(weight):
        assert weight.data_ptr() != 0

    torch.manual_seed(5)
    other = {name: torch.randn(value.shape) / 10 for name, value in net().state_dict().items()}
    for each in (model, twins.plain):
        each.load_state_dict(other)
        each.blocks[0].down.weight.data[5:].mul_(2)
        each.blocks[0].down.weight.data.add_(0.01)
    twins.check_weights()
    with twins.rt.use(weight, write=True):
        # No op of the weight's own announces this write.
        torch.from_dlpack(weight.detach()).fill_(0.01)
    twins.plain.blocks[2].up.weight.data.fill_(0.01)
    twins.train(1)
    whole = twins.rt.whole_state_dict()
    if twins.rank == 0:
        assert whole["head.weight"] is whole["embed.weight"]
        assert_close(whole, twins.plain.state_dict())
    else:
        assert whole == {}

    weight.data = torch.zeros(61, 37, device=TORCH_DEVICE)
    with pytest.raises(twinmem.StateError, match=r"blocks.2.up.weight was given other memory"):
        twins.optimizer.step()


def test_a_sharded_weight_has_one_value():
    on_ranks(2, reads_and_writes)


def starts_from_rank_zero(group):
    def model_of(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(9, 7), nn.BatchNorm1d(7), nn.Linear(7, 5))
        model[1].running_mean.normal_()
        return model

    rt = twinmem.manage(model_of(group.rank()), device=DEVICE, process_group=group)
    assert_same_bits(rt.whole_state_dict(None), model_of(0).state_dict())


def test_all_ranks_start_from_the_first_ones_model():
    on_ranks(2, starts_from_rank_zero)


def fits_the_loop(group):
    twins = Twins(group, make_optimizer=adamw)
    schedules = [
        torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for optimizer in (twins.optimizer, twins.plain_optimizer)
    ]
    for step in range(3):
        twins.zero_grad()

        def closure(step=step):
            twins.backward(step)
            return step

        assert twins.optimizer.step(closure) == step
        twins.plain_optimizer.step()
        for schedule in schedules:
            schedule.step()
        # Its own state, and then the state of an optimizer that was never sharded.
        source = (twins.optimizer, twins.plain_optimizer)[step % 2]
        twins.optimizer.load_state_dict(copy.deepcopy(source.state_dict()))
    twins.close_and_check()
    twins.model.to(TORCH_DEVICE)
    twins.optimizer.load_state_dict(twins.optimizer.state_dict())
    for model, optimizer in ((twins.model, twins.optimizer), (twins.plain, twins.plain_optimizer)):
        loss_of(model, 0, 0).backward()
        optimizer.step()
    assert_close(twins.model.state_dict(), twins.plain.state_dict())


def test_schedulers_closures_state_dicts_and_life_after_close():
    on_ranks(2, fits_the_loop)


def refuses(group):
    def refused(match, model, optimizer=None, error=twinmem.InvalidArgumentError, **options):
        before = {name: value.clone() for name, value in model.state_dict().items()}
        with pytest.raises(error, match=match):
            twinmem.manage(model, optimizer, device=DEVICE, process_group=group, **options)
        assert_same_bits(model.state_dict(), before)

    class Own(torch.optim.SGD):
        def step(self):
            super().step()

    model = net(layers=2)
    matrices = [weight for weight in model.parameters() if weight.dim() == 2]
    for kind in (torch.optim.Muon, torch.optim.Adafactor, torch.optim.LBFGS):
        refused(f"{kind.__name__} needs whole tensors", model, kind(matrices))
    refused("twinmem_elementwise", model, Own(matrices))
    refused("not in the sharded model", model, sgd([nn.Parameter(torch.ones(3))]))
    refused(r"rank 0 has .* where rank 1 has", net(layers=1 + group.rank()))
    refused(
        "rank 1 failed" if group.rank() == 0 else "Raise it to at least",
        model,
        error=twinmem.Error,
        model_data_limit=[None, 9000][group.rank()],
    )
    refused("chunk_size", model, sharding=twinmem.Sharding(chunk_size=[]))
    model.head.weight = nn.Parameter(model.embed.weight.data)
    refused("two Parameters on the same memory", model)
    with pytest.raises(twinmem.InvalidArgumentError, match="ProcessGroup"):
        twinmem.manage(model, process_group="world")

    model = net(layers=2)
    rt = twinmem.manage(model, device=DEVICE, process_group=group)
    loss_of(model, 0, 0).backward()
    with pytest.raises(twinmem.StateError, match="manage_optimizer"):
        adamw(model.parameters()).step()
    own = Own(model.parameters())
    own.twinmem_elementwise = True
    rt.manage_optimizer(own)
    own.step()
    model.late = nn.Linear(2, 2)
    with pytest.raises(twinmem.StateError, match=r"late.weight joined the model after"):
        loss_of(model, 0, 0)
    del model.late
    model.embed.weight.register_post_accumulate_grad_hook(print)
    with pytest.raises(twinmem.StateError, match=r"embed.weight has a post-accumulate"):
        loss_of(model, 0, 0)


def test_what_cannot_be_sharded_is_refused_and_the_model_is_kept():
    on_ranks(2, refuses)


def refuses_a_trainers_treatment(group):
    def sharded():
        model = nn.Linear(8, 8).to(TORCH_DEVICE)
        optimizer = sgd(model.parameters())
        twinmem.manage(model, optimizer, device=DEVICE, process_group=group)
        return model, optimizer

    model, optimizer = sharded()
    model.weight.data = model.weight.data.clone()
    with pytest.raises(twinmem.StateError, match=r"other memory.* use managed_trainer"):
        optimizer.state_dict()
    replicated = nn.parallel.DistributedDataParallel(sharded()[0], process_group=group)
    with pytest.raises(twinmem.StateError, match=r"DistributedDataParallel.* use managed_trainer"):  # noqa: PT012
        for _ in range(2):
            replicated(torch.ones(8, device=TORCH_DEVICE)).sum().backward()


def test_a_sharded_model_in_a_stock_trainer_is_told_the_way_out():
    world = World(2)
    try:
        world.run(2, refuses_a_trainers_treatment)
    finally:
        world.stop()


def warnings_of_views(group, kept):
    model = nn.Linear(8, 8).to(TORCH_DEVICE)
    views = [model.weight[:2]] if kept else []
    with tempfile.TemporaryFile("w+") as log, open(os.dup(2)) as stderr:
        os.dup2(log.fileno(), 2)
        try:
            twinmem.manage(model, device=DEVICE, process_group=group).close()
        finally:
            os.dup2(stderr.fileno(), 2)
        log.seek(0)
        assert log.read().count("weight gets new memory") == len(views)


@pytest.mark.parametrize("kept", [False, True])
def test_only_a_users_view_from_before_manage_is_named(kept):
    on_ranks(2, warnings_of_views, kept)


def with_activations_placed(group, checkpointing):
    results = []
    for stress in (False, True):
        # The ranks differ in what they evict and keep, and so in when they cast a weight again.
        options = {"policy": EvictAll()} if stress else {"activations": "resident"}
        twins = Twins(group, lambda: net(checkpointing=checkpointing), limit=None, **options)
        if stress and group.rank() == 0:
            stressed(twins.rt)
        for step in range(4):
            with torch.autocast(TORCH_DEVICE.type, torch.bfloat16, enabled=step % 2 == 1):
                loss = loss_of(twins.model, step, twins.rank)
            loss.backward()
            twins.optimizer.step()
            twins.optimizer.zero_grad()
        results.append(twins.rt.whole_state_dict(None))
        totals = twins.rt.totals
        twins.rt.close(gather=False)
    assert_same_bits(*results)
    if group.rank() == 0:
        assert totals.h2d_bytes_by_kind["activation"] > 0
        assert (totals.kept_bytes > 0) == (checkpointing is not None)


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "not reentrant"])
def test_placing_activations_changes_no_bit(checkpointing):
    on_ranks(2, with_activations_placed, checkpointing)
