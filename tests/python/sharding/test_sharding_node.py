"""twinmem's own sharding as a real job uses it: files, collectives of the user's, and the store."""

import datetime
import os
import signal
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import twinmem
from ranks import World, on_ranks
from sharded_twins import Twins, assert_close, loss_of, net, tokens
from support import DEVICE, TORCH_DEVICE, assert_same_bits, llama, mlp
from twinmem._sharding.node import gpu_of_rank


def fills(group, path):
    with torch.device("meta"):
        model = net()
    options = {"device": DEVICE, "process_group": group}
    with pytest.raises(twinmem.InvalidArgumentError, match="missing"):
        twinmem.manage(
            model, weights=path.with_name("missing") if group.rank() else path, **options
        )
    # Nothing initialises the gates.
    with pytest.raises(
        twinmem.InvalidArgumentError, match=r"nothing gave values to blocks\.0\.gate"
    ):
        twinmem.manage(model, init=True, **options)
    assert [(w.shape, w.is_meta) for w in model.parameters()] == [
        (w.shape, True) for w in net().parameters()
    ]
    with twinmem.manage(model, weights=path, **options) as rt:
        assert_same_bits(rt.whole_state_dict(None), net().state_dict())

    results = []
    for process_group in (None, group):
        with torch.device("meta"):
            model = mlp(3)
        torch.manual_seed(group.rank() if process_group else 0)
        twinmem.manage(model, device=DEVICE, init=True, process_group=process_group).close()
        results.append(model.state_dict())
    assert_same_bits(*results)


def fills_buffers(group, folder):
    with torch.device("meta"):
        model = llama()
    with twinmem.manage(model, device=DEVICE, process_group=group, weights=folder):
        assert model.model.rotary_emb.inv_freq.cpu().equal(llama().model.rotary_emb.inv_freq)


def test_buffers_that_no_file_has_get_their_values(tmp_path):
    llama().save_pretrained(tmp_path)
    on_ranks(2, fills_buffers, tmp_path)


def test_weights_and_init_fill_the_shares(tmp_path):
    save_file({k: v.clone() for k, v in net().state_dict().items()}, tmp_path / "net.safetensors")
    on_ranks(2, fills, tmp_path / "net.safetensors")


class Centred(nn.Module):
    """Its weights take several chunks, and its collective stands between them."""

    def __init__(self, group):
        super().__init__()
        self.group = group
        self.layers = nn.ModuleList(nn.Linear(128, 128, bias=False) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            mean = x.detach().float().mean().reshape(1)
            dist.all_reduce(mean, group=self.group)
            x = layer(x - mean)
        return x


def has_collectives(group):
    gathered = []
    for autocast in (False, True):
        model = nn.Sequential(*(Centred(group) for _ in range(3)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with twinmem.manage(
            model,
            optimizer,
            DEVICE,
            model_data_limit=("1500KiB", "210KiB")[group.rank()],
            process_group=group,
            sharding=twinmem.Sharding(chunk_size=65536),
        ) as rt:
            for _ in range(3):
                with torch.autocast(TORCH_DEVICE.type, enabled=autocast):
                    loss = model(torch.randn(4, 128, device=TORCH_DEVICE)).sum()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            gathered.append(rt.rank_stats().gathered_bytes)
    return gathered


def test_a_collective_inside_forward_works_under_unequal_limits():
    first, second = on_ranks(2, has_collectives)
    assert first == second


class Averaging(torch.optim.SGD):
    """Like a schedule-free optimizer, it moves the weights when it is told to evaluate."""

    twinmem_elementwise = True

    @torch.no_grad()
    def eval(self):
        for weight, state in self.state.items():
            weight.lerp_(state["momentum_buffer"], 0.1)


def has_state(group):
    twins = Twins(group, lambda: net().bfloat16(), twinmem.optim.AdamW, limit=None)
    loss_of(twins.model, 0, group.rank()).backward()
    twins.optimizer.step()
    weight = twins.model.embed.weight
    master = twins.optimizer.master_weight(weight)
    assert torch.equal(master.bfloat16(), weight)
    assert not torch.equal(master, weight.float())

    own = twins.optimizer.state_dict()
    first = [own]
    dist.broadcast_object_list(first, group=group, group_src=0)
    with pytest.raises(twinmem.InvalidArgumentError, match="the shares of rank 0 of 2"):
        twins.optimizer.load_state_dict(first[0])
    twins.optimizer.load_state_dict(own)
    assert torch.equal(twins.optimizer.master_weight(weight), master)
    twins.rt.close()

    twins = Twins(group, make_optimizer=lambda weights: Averaging(weights, 0.1, momentum=0.9))
    twins.train(2)
    twins.optimizer.eval()
    twins.plain_optimizer.eval()
    twins.close_and_check()


def test_state_masters_and_evaluation_mode():
    on_ranks(2, has_state)


def takes_one_path(group):
    same_path = twinmem.Sharding(same_path=True)

    def fast(weights):
        return twinmem.optim.AdamW(weights, eps=1e-4, max_grad_norm=0.5)

    twins = Twins(group, make_optimizer=fast, sharding=same_path)

    def train(steps):
        for step in range(steps):
            twins.zero_grad()
            twins.backward(step)
            twins.step()
        return twins.rt.rank_stats().rounds

    assert train(2) > 20
    assert train(3) == 2
    # All turn to something else, and then one reads the weights on its own.
    with torch.no_grad():
        for step in range(2):
            assert_close(loss_of(twins.model, step, 0), loss_of(twins.plain, step, 0))
    assert train(5) == 2
    assert bool(twins.rt.whole_state_dict(0)) == (group.rank() == 0)
    twins.check_weights()

    for steps_before in (5, 0):
        train(steps_before)
        twins.zero_grad()
        path = [0, 1, 5] if group.rank() == 1 else None
        with pytest.raises(twinmem.StateError, match=r"left the path of rank \d.*same_path"):
            twins.model(tokens(0, 0), path).backward()
    train(2)
    twins.check_weights()
    twins.rt.close()


def test_ranks_on_one_path_make_two_rounds_and_a_stray_is_an_error():
    on_ranks(2, takes_one_path)


def stalls(group):
    """Rank 0 hosts the store of a second group, and stops until rank 1 has had its error."""
    timeout = datetime.timedelta(seconds=2)
    host = [None]
    if group.rank() == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        host = [(listener.getsockname()[1], os.getpid())]
        store = dist.TCPStore(
            "127.0.0.1", host[0][0], None, True, timeout, False, master_listen_fd=listener.detach()
        )
    dist.broadcast_object_list(host, group=group)
    if group.rank() == 1:
        store = dist.TCPStore("127.0.0.1", host[0][0], timeout=timeout)
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=group.rank(), world_size=2, timeout=timeout)
    rt = twinmem.manage(mlp(2), device=DEVICE, process_group=dist.group.WORLD)
    dist.barrier()
    if dist.get_rank() == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    while "stopped" not in Path(f"/proc/{host[0][1]}/status").read_text():
        time.sleep(0.01)
    with pytest.raises(twinmem.StateError, match="the process that hosts it did not answer"):
        rt.barrier()


def test_a_stalled_host_of_the_store_is_an_error():
    World(2).run(2, stalls, dying=[0])


def test_auto_follows_the_group_then_the_program_then_the_launcher(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setenv("LOCAL_RANK", "3")
    unbound = SimpleNamespace(bound_device_id=None)
    assert gpu_of_rank(unbound) == 3
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 5)
    assert gpu_of_rank(unbound) == 5
    assert gpu_of_rank(SimpleNamespace(bound_device_id=torch.device("cuda", 6))) == 6
