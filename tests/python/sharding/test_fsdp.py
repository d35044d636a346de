"""twinmem inside loops that PyTorch shards: FSDP2, hybrid sharding and tensor parallelism."""

import functools
import os
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import twinmem
from ranks import GPUS, World, example, on_ranks
from support import DEVICE, ON_GPU, TORCH_DEVICE, assert_same_bits, llama

WIDTH, INNER = 128, 256


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, INNER)
        self.down = nn.Linear(INNER, WIDTH)
        # On three or four ranks, some have none of it.
        self.gate = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return x + self.gate.mean() * self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, layers=4):
        super().__init__()
        self.embed = nn.Embedding(53, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.head = nn.Linear(WIDTH, 53, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for index, block in enumerate(self.blocks):
            x = checkpoint(block, x, use_reentrant=False) if index == 1 else block(x)
        return nn.functional.cross_entropy(self.head(x).float() / 16, tokens.roll(1))


def net(dtype=torch.float32):
    torch.manual_seed(0)
    return Net().to(dtype)


class Layout:
    """How the ranks shard. `copies` of them see different data."""

    def __init__(self, group, kind="fsdp", **options):
        self.options, self.data, self.tensor = options, None, None
        self.copies, self.copy = group.size(), group.rank()
        if kind == "fsdp":
            self.data = DeviceMesh.from_group(group, TORCH_DEVICE.type)
        elif kind == "tensor":
            self.tensor = DeviceMesh.from_group(group, TORCH_DEVICE.type)
            self.copies, self.copy = 1, 0
        elif kind == "hybrid":
            self.data = square_mesh()
        else:
            self.data, self.tensor = square_mesh()["outer"], square_mesh()["inner"]
            self.copies, self.copy = 2, group.rank() // 2

    def shard(self, model):
        if not model.embed.weight.is_meta:
            model.to(TORCH_DEVICE)
        for block in model.blocks if self.tensor else ():
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, self.tensor, plan)
        for module in (*model.blocks, model) if self.data else ():
            fully_shard(module, mesh=self.data, **self.options)
        return model


@functools.cache
def square_mesh():
    return init_device_mesh(TORCH_DEVICE.type, (2, 2), mesh_dim_names=("outer", "inner"))


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def manage(model, optimizer=None, **options):
    """The limit holds less than this rank's weights and gradients."""
    device = twinmem.Device(DEVICE)
    device.inject_delays(float(os.environ.get("TWINMEM_TEST_DELAY", "0")), seed=1)
    limit = sum(local(weight).nbytes for weight in model.parameters()) * 3 // 2
    return twinmem.manage(model, optimizer, device, model_data_limit=limit, **options)


def train(model, optimizer, copies, steps=3, first=0, micro_batches=1, clip=False):
    for step in range(first, first + steps):
        optimizer.zero_grad()
        for micro_batch in range(micro_batches):
            for copy in copies:
                generator = torch.Generator().manual_seed(100 * step + 10 * micro_batch + copy)
                tokens = torch.randint(53, (6,), generator=generator).to(TORCH_DEVICE)
                (model(tokens) / len(copies)).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


def tensors_of(model, optimizer, convert=local):
    found = {}
    for name, weight in model.named_parameters():
        own = {"": weight, "grad": weight.grad, **optimizer.state.get(weight, {})}
        found |= {f"{name}.{key}": value for key, value in own.items() if value is not None}
    copies = {name: convert(value).detach().to("cpu", copy=True) for name, value in found.items()}
    # A remainder's bits may be those of a NaN.
    return {k: v.view(torch.int8) if "remainder" in k else v for k, v in copies.items()}


def same_bits(group, kind):
    mixed = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    one_mesh = kind in ("fsdp", "hybrid")
    for options, make_optimizer, micro_batches in (
        ({}, functools.partial(torch.optim.AdamW, lr=0.01, foreach=one_mesh), 2),
        (mixed, functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, foreach=False), 1),
    ):
        layout, results = Layout(group, kind, **options), []
        for managed in (False, True):
            model = layout.shard(net())
            optimizer = make_optimizer(model.parameters())
            with warnings.catch_warnings(action="error", category=UserWarning):
                if managed:
                    rt = manage(model, optimizer)
                    rt._core.stress_activations()
                    model.head.register_forward_hook(lambda *_, rt=rt: rt.suspend())
                train(model, optimizer, [layout.copy], 2, 0, micro_batches, clip=one_mesh)
            results.append(tensors_of(model, optimizer))
        assert_same_bits(*results)
        assert rt.last_iteration.evictions > 0
        assert rt.totals.d2h_bytes_by_kind["activation"] > 0
        own_bytes = sum(each.nbytes for each in results[0].values() if each.dim() > 0)
        assert rt.model_bytes() + rt.model_bytes("host") == pytest.approx(own_bytes, rel=0.05)
        rt.close()
        assert_same_bits(tensors_of(model, optimizer), results[0])


def layouts(*cases):
    """Gloo does not carry the collectives of DTensor on a GPU."""
    gloo = pytest.mark.skip(reason="needs a GPU for each rank")
    marked = [
        pytest.param(ranks, kind, marks=gloo if ON_GPU and ranks > GPUS else ())
        for ranks, kind in cases
    ]
    return pytest.mark.parametrize(("ranks", "kind"), marked)


@layouts(
    (1, "fsdp"), (3, "fsdp"), (4, "fsdp"), (4, "hybrid"), (1, "tensor"), (2, "tensor"), (4, "both")
)
def test_stock_optimizers_give_the_bits_of_the_run_without_twinmem(ranks, kind):
    on_ranks(ranks, same_bits, kind)


def two_ranks_prefetch(group):
    """It needs only FSDP2's own collectives, so Gloo can run it on one GPU."""
    layout, results = Layout(group), []
    for limit in (None, "1GiB", "tight"):
        model = layout.shard(net())
        model.blocks[2].set_modules_to_forward_prefetch([model.blocks[3]])
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        if limit == "tight":
            rt = manage(model, optimizer)
        elif limit:
            rt = twinmem.manage(model, optimizer, DEVICE, model_data_limit=limit)
        train(model, optimizer, [layout.copy], 2)
        with torch.no_grad():
            model(torch.arange(4, device=TORCH_DEVICE))
        model.reshard()
        train(model, optimizer, [layout.copy], 1, 2, micro_batches=2)
        results.append(tensors_of(model, optimizer))
        assert_same_bits(results[-1], results[0])
        if limit:
            assert (rt.totals.evictions > 0) == (limit == "tight")
            rt.close()


def test_two_ranks_with_prefetch_and_evaluation():
    on_ranks(2, two_ranks_prefetch)


def fast_optimizers(group, kind):
    layout = Layout(group, kind)
    for make, tolerance in ((twinmem.optim.AdamW, 2e-5), (twinmem.optim.AdamW8bit, 2e-3)):
        settings = {"lr": 0.003, "eps": 1e-3, "max_grad_norm": 0.1, "cpu_share": 0.3}
        plain = net().to(TORCH_DEVICE)
        plain_optimizer = make(plain.parameters(), **settings)
        train(plain, plain_optimizer, range(layout.copies))
        model = layout.shard(net())
        optimizer = make(model.parameters(), **settings)
        with manage(model, optimizer) as rt:
            train(model, optimizer, [layout.copy])
            assert rt.last_iteration.evictions > 0
            moved = rt.cpu_gpu_move_volume
            optimizer.flush()
            assert rt.cpu_gpu_move_volume > moved, "no update was put off"
            close = functools.partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance)
            assert optimizer.last_grad_norm > 0.1
            close(optimizer.last_grad_norm, plain_optimizer.last_grad_norm)
            for weight, expected in zip(model.parameters(), plain.parameters(), strict=True):
                close(whole(weight), whole(expected))
                close(whole(optimizer.master_weight(weight)), whole(expected))
                assert optimizer.state[weight].keys() == plain_optimizer.state[expected].keys()


@layouts((1, "fsdp"), (3, "fsdp"), (4, "hybrid"), (2, "tensor"), (4, "both"))
def test_fast_optimizers_match_one_process(ranks, kind):
    on_ranks(ranks, fast_optimizers, kind)


OPTIMIZERS = (torch.optim.AdamW, twinmem.optim.AdamW, twinmem.optim.AdamW8bit)


def saves_or_resumes(group, folder, resumes):
    """All ranks see the same data, so their number changes only the rounding."""
    results = []
    for index, make in enumerate(OPTIMIZERS):
        model = Layout(group).shard(net(torch.bfloat16))
        optimizer = make(model.parameters(), lr=0.003, eps=1e-3)
        files = {"checkpoint_id": folder / str(index), "process_group": group}
        with manage(model, optimizer) as rt:
            if not resumes:
                train(model, optimizer, [0], 2)
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            if resumes:
                dcp.load(state, **files)
                set_state_dict(
                    model,
                    optimizer,
                    model_state_dict=state["model"],
                    optim_state_dict=state["optimizer"],
                )
            else:
                dcp.save(state, **files)
            del state
            optimizer.zero_grad()
            saved = tensors_of(model, optimizer, whole)
            train(model, optimizer, [0], 1, first=2)
            results.append((saved, {name: whole(w) for name, w in model.named_parameters()}))
            with pytest.raises(twinmem.InvalidArgumentError, match="has DTensors"):
                rt.save(folder / "own")
    return results if group.rank() == 0 else None


def test_a_distributed_checkpoint_resumes_on_another_number_of_ranks(tmp_path):
    writers, readers = (1, 1) if GPUS == 1 else (2, 1 if ON_GPU else 3)
    first = on_ranks(writers, saves_or_resumes, tmp_path, False)[0]
    second = on_ranks(readers, saves_or_resumes, tmp_path, True)[0]
    for (saved, trained), (loaded, resumed) in zip(first, second, strict=True):
        assert_same_bits(loaded, saved)
        torch.testing.assert_close(resumed, trained, rtol=0.01, atol=0.002)


def streams(group, kind, path):
    layout = Layout(group, kind)
    with torch.device("meta"):
        model = layout.shard(net())
    optimizer = twinmem.optim.AdamW(model.parameters())
    with manage(model, optimizer, weights=path):
        assert_same_bits({k: whole(v) for k, v in model.state_dict().items()}, net().state_dict())
        train(model, optimizer, [layout.copy], 2)
        assert optimizer.last_grad_norm.isfinite()


@layouts((1, "fsdp"), (3, "fsdp"), (4, "both"))
def test_weights_stream_into_a_sharded_meta_model(tmp_path, ranks, kind):
    save_file({k: v.clone() for k, v in net().state_dict().items()}, tmp_path / "net.safetensors")
    on_ranks(ranks, streams, kind, tmp_path / "net.safetensors")


def streams_under_adapters(group, folder):
    from peft import LoraConfig, get_peft_model

    with torch.device("meta"):
        model = get_peft_model(llama(), LoraConfig(target_modules=["q_proj"]))
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=Layout(group).data)
    tokens = torch.arange(8, device=TORCH_DEVICE)[None]
    with manage(model, weights=folder, init=True), torch.no_grad():
        assert model(tokens).logits.equal(llama().to(TORCH_DEVICE)(tokens).logits)
        assert all(whole(w).any() for name, w in model.named_parameters() if "lora_A" in name)


def test_base_weights_stream_into_a_sharded_model_with_adapters(tmp_path):
    llama().save_pretrained(tmp_path)
    # On a GPU, DTensor's first random op waits for the whole world, so no rank may stand by.
    world = World(1 if ON_GPU else 2)
    try:
        world.run(world.size, streams_under_adapters, tmp_path)
    finally:
        world.stop()


def habits(group):
    layout = Layout(group)
    expected = layout.shard(net())
    expected_optimizer = twinmem.optim.AdamW(expected.parameters())
    # Sharding after `manage` replaces the managed weights.
    model = net()
    rt = manage(model)
    optimizer = twinmem.optim.AdamW(layout.shard(model).parameters())
    for each, its_optimizer in ((expected, expected_optimizer), (model, optimizer)):
        train(each, its_optimizer, [layout.copy], 2)
        for weight in each.parameters():
            weight.data.mul_(0.5)
        rt.suspend()
        each.to(TORCH_DEVICE)
        train(each, its_optimizer, [layout.copy], 1, 2)
    assert_same_bits(tensors_of(model, optimizer), tensors_of(expected, expected_optimizer))
    assert rt.totals.evictions > 0
    rt.close()

    offloaded = Layout(group, offload_policy=CPUOffloadPolicy(pin_memory=False)).shard(net())
    with pytest.raises(twinmem.InvalidArgumentError, match="Leave offload_policy out"):
        manage(offloaded)
    with pytest.raises(twinmem.InvalidArgumentError, match="class DTensor"):
        twinmem.manage(expected, device=DEVICE, process_group=group)
    with pytest.raises(twinmem.InvalidArgumentError, match="reduce_dtype"):
        twinmem.optim.AdamW(expected.parameters(), accumulate_in_fp32=True)


def test_late_sharding_writes_and_refusals():
    on_ranks(2, habits)


def runs_the_example(group):
    return [example("sharded").train(kind, DEVICE, group, 2) for kind in ("fsdp2", "twinmem")]


def test_the_example_trains_alike_under_both_kinds():
    for by_fsdp, by_twinmem in on_ranks(2, runs_the_example):
        assert by_fsdp[1] < by_fsdp[0]
        assert by_fsdp == pytest.approx(by_twinmem, rel=1e-4)
