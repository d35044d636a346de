"""Checkpoints that all ranks write at once, and twinmem's own AdamW on shares."""

import math
import os
import signal

import pytest
import torch

import twinmem
from ranks import World, on_ranks
from sharded_twins import Twins, adamw, assert_close, loss_of, net, sgd, tight_limit
from support import DEVICE, TORCH_DEVICE, assert_same_bits


def fast_adamw(weights, **options):
    return twinmem.optim.AdamW(weights, lr=0.003, eps=1e-4, **options)


OPTIMIZERS = {"sgd": sgd, "adamw": adamw, "fast": fast_adamw}


def managed(group, optimizer, dtype=torch.float32, limit=True):
    model = net().to(dtype)
    stepper = OPTIMIZERS[optimizer](model.parameters())
    limit = tight_limit(model, group) * 4 // dtype.itemsize if limit else None
    rt = twinmem.manage(model, stepper, DEVICE, model_data_limit=limit, process_group=group)
    return rt, model, stepper


def train(group, model, optimizer, steps):
    """Six batches a step, however many ranks share them."""
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    for step in steps:
        optimizer.zero_grad()
        batches = range(rank, 6, ranks)
        (sum(loss_of(model, step, batch) for batch in batches) / len(batches)).backward()
        optimizer.step()


def saves(group, folder, optimizer):
    rt, model, stepper = managed(group, optimizer)
    train(group, model, stepper, [0])
    rt.save(folder, {"step": 1})


def resumes(group, folder, optimizer, step):
    rt, model, stepper = managed(group, optimizer)
    assert rt.load(folder) == {"step": step}
    train(group, model, stepper, [step])
    rt.save(folder, {"step": step + 1})
    rt.close()

    plain = net().to(TORCH_DEVICE)
    train(None, plain, (sgd if optimizer == "sgd" else adamw)(plain.parameters()), range(step + 1))
    assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("optimizer", "course"), [("sgd", (2, 1)), ("adamw", (2, 3, None, 2)), ("fast", (2, 1, 2))]
)
def test_a_checkpoint_opens_on_any_number_of_ranks(tmp_path, optimizer, course):
    on_ranks(course[0], saves, tmp_path, optimizer)
    for step, ranks in enumerate(course[1:], 1):
        if ranks is None:
            resumes(None, tmp_path, optimizer, step)
        else:
            on_ranks(ranks, resumes, tmp_path, optimizer, step)


def resumes_exactly(group, folder):
    rt, model, optimizer = managed(group, "fast", torch.bfloat16)
    train(group, model, optimizer, [0])
    rt.save(folder)
    train(group, model, optimizer, [1, 2])
    again, model, optimizer = managed(group, "fast", torch.bfloat16, limit=False)
    again.load(folder)
    train(group, model, optimizer, [1, 2])
    assert_same_bits(again.whole_state_dict(None), rt.whole_state_dict(None))


@pytest.mark.parametrize("ranks", [1, 2])
def test_bf16_training_resumes_bit_for_bit_under_another_limit(tmp_path, ranks):
    on_ranks(ranks, resumes_exactly, tmp_path)


def clips_and_skips_together(group):
    twins = Twins(group, make_optimizer=adamw)
    twins.rt.close()
    model = net()
    # It finds the runtime by itself, whichever is made first.
    early = fast_adamw(model.parameters(), max_grad_norm=0.3) if group.size() == 2 else None
    rt = twinmem.manage(
        model, device=DEVICE, model_data_limit=tight_limit(model, group), process_group=group
    )
    optimizer = early or fast_adamw(model.parameters(), max_grad_norm=0.3)
    for step in range(4):
        optimizer.zero_grad()
        loss_of(model, step, group.rank()).backward()
        if step == 2:
            # It reaches a single rank's share.
            model.blocks[0].gate.grad.fill_(math.inf)
            optimizer.step()
            continue
        optimizer.step()
        twins.plain_optimizer.zero_grad()
        twins.plain_backward(step)
        norm = torch.nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.3)
        twins.plain_optimizer.step()
        assert norm > 0.3
        assert_close(optimizer.last_grad_norm.float(), norm)
    assert optimizer.skipped_steps == 1
    assert rt.totals.evictions > 0
    rt.close()
    assert_close(model.state_dict(), twins.plain.state_dict())
    for weight, plain in zip(model.parameters(), twins.plain.parameters(), strict=True):
        assert_close(optimizer.state[weight], twins.plain_optimizer.state[plain])


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_fast_adamw_clips_and_skips_over_all_ranks(ranks):
    on_ranks(ranks, clips_and_skips_together)


def adds_up_in_fp32(group):
    model = net(layers=1).bfloat16()
    optimizer = fast_adamw(model.parameters(), accumulate_in_fp32=True)
    rt = twinmem.manage(model, optimizer, DEVICE, process_group=group)
    weight = model.blocks[0].up.weight
    with rt.no_sync():
        (weight * 512).sum().backward()
    (weight * (1 + group.rank())).sum().backward()
    assert rt.whole_gradient(weight).unique().tolist() == [513.5]
    optimizer.step()


def test_fp32_accumulation_is_also_reduced_in_fp32():
    on_ranks(2, adds_up_in_fp32)


def loses_a_rank_in_a_save(group, folder):
    saves(group, folder, "adamw")
    rt, model, optimizer = managed(group, "adamw")
    train(group, model, optimizer, [5])
    if group.rank() == 1:
        # By now the other rank is writing its files.
        rt._describe = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):
        rt.save(folder, {"step": -1})


@pytest.mark.emulated
def test_the_last_checkpoint_outlives_a_rank_that_dies_in_the_next_save(tmp_path):
    World(2).run(2, loses_a_rank_in_a_save, tmp_path, dying=[1])
    resumes(None, tmp_path, "adamw", 1)
