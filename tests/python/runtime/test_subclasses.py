"""Weights and optimizer state of tensor subclasses move, and are saved, through their leaves."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import twinmem
from support import TORCH_DEVICE, assert_same_bits
from twinmem._leaves import follow_leaves, leaves, module_leaves, named_leaves
from twins import EvictAll, stressed

pytestmark = pytest.mark.filterwarnings("ignore:.*[Dd]eprecat")

WIDTH = 128
BLOCKS = 6


def torchao_config(name, **options):
    def convert(linear):
        quantization = pytest.importorskip("torchao.quantization")
        quantization.quantize_(linear, getattr(quantization, name)(**options))
        return linear

    return convert


def torchao_nf4(linear):
    to_nf4 = pytest.importorskip("torchao.dtypes").to_nf4
    linear.weight = nn.Parameter(to_nf4(linear.weight.detach()), requires_grad=False)
    return linear


def bnb_layer(name, **options):
    """It is quantised only when it goes to a device."""

    def convert(linear):
        layer = getattr(pytest.importorskip("bitsandbytes.nn"), name)(
            WIDTH, WIDTH, False, **options
        )
        layer.weight.data = linear.weight.data
        return layer

    return convert


KINDS = {
    "int8, nested": torchao_config("Int8WeightOnlyConfig"),
    "int8": torchao_config("Int8WeightOnlyConfig", version=2),
    "fp8": torchao_config("Float8WeightOnlyConfig"),
    "nf4": torchao_nf4,
    "bnb nf4": bnb_layer("Linear4bit", quant_type="nf4", compute_dtype=torch.bfloat16),
    "bnb fp4": bnb_layer("Linear4bit", compress_statistics=False, compute_dtype=torch.bfloat16),
    "bnb int8": bnb_layer("Linear8bitLt", has_fp16_weights=False, threshold=6.0),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


class Block(nn.Module):
    def __init__(self, convert):
        super().__init__()
        self.base = convert(
            nn.Linear(WIDTH, WIDTH, False, dtype=torch.bfloat16).requires_grad_(False)
        )
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, inputs):
        return inputs + self.base(inputs * self.gain.bfloat16())


def quantised(kind, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(Block(KINDS[kind]) for _ in range(BLOCKS)))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2)


def train(model, optimizer, steps, recompute=False):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        hidden = torch.randn(32, WIDTH, generator=generator).to(TORCH_DEVICE, torch.bfloat16)
        for block in model:
            hidden = checkpoint(block, hidden, use_reentrant=False) if recompute else block(hidden)
        hidden.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def as_bytes(named):
    return {
        name: torch.stack([leaf.detach().cpu()]).view(-1).view(torch.uint8) for name, leaf in named
    }


def values(model, optimizer=None):
    named = module_leaves(model)[0]
    for name, weight in model.named_parameters() if optimizer else ():
        for key, value in optimizer.state.get(weight, {}).items():
            named += named_leaves(f"{name}.{key}", value)
    return as_bytes(named)


def plain_values(kind, steps, make=adamw):
    model = quantised(kind).to(TORCH_DEVICE)
    train(model, make(model), range(steps))
    return values(model)


@contextlib.contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="twinmem")
        yield


LIMIT = 2 * WIDTH * WIDTH + 8192


@each_kind
@pytest.mark.parametrize("recompute", [False, True])
def test_frozen_weights_move_and_are_never_copied_back(device, kind, recompute):
    expected, model = plain_values(kind, 5), quantised(kind)
    weights, optimizer = list(model.parameters()), adamw(model)
    options = {"policy": EvictAll()} if recompute else {"model_data_limit": LIMIT}
    with no_warnings(), twinmem.manage(model, optimizer, device, **options) as rt:
        if recompute:
            stressed(rt)
        assert {weight.device for weight in model.parameters()} == {rt.device}
        assert all(rt._core.holds(leaf) for _, leaf in module_leaves(model)[0])
        train(model, optimizer, range(5), recompute)
        last = rt.last_iteration
        assert last.h2d_bytes_by_kind["weight"] > WIDTH * WIDTH
        assert last.d2h_bytes_by_kind["weight"] <= BLOCKS * model[0].gain.nbytes
        assert_same_bits(values(model), expected)
    assert all(own is weight for own, weight in zip(model.parameters(), weights, strict=True))
    assert all(each.is_cpu for weight in weights for each in (weight, *leaves(weight)))
    assert_same_bits(values(model), expected)


@each_kind
def test_moving_a_managed_model_to_its_device_keeps_it_managed(device, kind):
    """Trainers and pipelines do so, and PyTorch then swaps each wrapper for a new one."""
    model = quantised(kind)
    with twinmem.manage(model, optimizer := adamw(model), device, model_data_limit=LIMIT) as rt:
        model.to(rt.device)
        train(model, optimizer, range(3))
        assert all(rt._core.holds(leaf) for _, leaf in module_leaves(model)[0])
    assert all(leaf.is_cpu for _, leaf in module_leaves(model)[0])
    assert_same_bits(values(model), plain_values(kind, 3))
    twinmem.manage(model, device=device).close()


@each_kind
def test_a_checkpoint_has_the_codes_and_the_scales(device, tmp_path, kind):
    def make(model):
        return twinmem.optim.AdamW(model.parameters(), lr=1e-2)

    for seed, steps in ((0, range(2)), (1, range(2, 4))):
        model = quantised(kind, seed)
        with twinmem.manage(model, optimizer := make(model), device, model_data_limit=LIMIT) as rt:
            if seed:
                rt.load(tmp_path)
            train(model, optimizer, steps)
            rt.save(tmp_path)
    assert_same_bits(values(model), plain_values(kind, 4, make))


def test_a_quantised_model_is_streamed_onto_the_meta_device(device, tmp_path):
    with twinmem.manage(saved := quantised("int8"), device=device) as rt:
        rt.save(tmp_path)
    model = quantised("int8", seed=1).to("meta")
    with twinmem.manage(model, optimizer := adamw(model), device, weights=tmp_path) as rt:
        assert model[0].base.weight.device == rt.device
        assert_same_bits(values(model), values(saved))
        train(model, optimizer, range(2))
    assert_same_bits(values(model), plain_values("int8", 2))


@pytest.mark.parametrize(("saved", "loaded"), [("bnb nf4", "bnb fp4"), ("int8", "fp8")])
def test_another_quantisation_does_not_load(device, tmp_path, saved, loaded):
    with twinmem.manage(quantised(saved), device=device) as rt:
        rt.save(tmp_path)
    with twinmem.manage(model := quantised(loaded, seed=1), device=device) as rt:
        before = values(model)
        with pytest.raises(twinmem.InvalidArgumentError, match="as it was when it was saved"):
            rt.load(tmp_path)
        assert_same_bits(values(model), before)


def test_a_checkpoint_of_codes_without_scales_still_loads(device, tmp_path):
    model = quantised("bnb nf4").to(TORCH_DEVICE)
    codes = copy.deepcopy(model)
    for block in codes:
        block.base.weight = nn.Parameter(block.base.weight.data.clone(), requires_grad=False)
        block.gain.data.fill_(2)
    with twinmem.manage(codes, device=device) as rt:
        rt.save(tmp_path)
    with twinmem.manage(model, device=device) as rt, pytest.warns(match="lacks the scales"):
        rt.load(tmp_path)
    assert (model[0].gain == 2).all()


@each_kind
def test_a_quantised_teacher_is_pinned_by_use_and_left_out_of_checkpoints(device, tmp_path, kind):
    teacher, inputs = quantised(kind), torch.ones(32, WIDTH, dtype=torch.bfloat16)
    expected = quantised(kind).to(TORCH_DEVICE)(inputs.to(TORCH_DEVICE))
    with twinmem.manage(nn.Linear(1, 1), device=device, model_data_limit=LIMIT) as rt:
        rt.manage_module(teacher, name="teacher")
        with rt.use(teacher[0].base):
            assert rt.model_bytes("device") > WIDTH * WIDTH // 2
        with torch.no_grad():
            assert torch.equal(teacher.to(rt.device)(inputs.to(rt.device)), expected)
        rt.save(tmp_path)
    assert not list(tmp_path.glob("members-*"))


def test_ops_inside_a_subclass_fetch_its_leaves_and_keep_their_writes(device):
    pair = TwoTensor(torch.ones(WIDTH), torch.ones(WIDTH))
    with twinmem.manage(nn.Module(), device=device) as rt:
        rt.manage_tensors([pair])
        for _ in range(2):
            pair.view(2, -1).mul_(2)
            assert rt.model_bytes("device") == 2 * pair.a.nbytes
            rt.suspend()
    assert pair.a.tolist() == pair.b.tolist() == [4] * WIDTH


def test_weights_that_are_quantised_after_manage_are_managed_when_used(device):
    model = nn.Sequential(*(Block(lambda linear: linear) for _ in range(BLOCKS)))
    with twinmem.manage(model, optimizer := adamw(model), device) as rt, no_warnings():
        for block in model:
            KINDS["int8"](block.base)
        train(model, optimizer, range(1))
        assert all(rt._core.holds(leaf) for _, leaf in module_leaves(model)[0])


def test_compiled_blocks_fetch_the_leaves_of_their_weights(device):
    def run(model):
        with torch.no_grad():
            hidden = torch.ones(32, WIDTH, dtype=torch.bfloat16, device=TORCH_DEVICE)
            for block in model:
                hidden = linear(hidden, block.base.weight)
            return hidden.cpu()

    linear = torch.compile(lambda inputs, weight: nn.functional.linear(inputs, weight))
    expected, model = run(quantised("int8").to(TORCH_DEVICE)), quantised("int8")
    with twinmem.manage(model, device=device, model_data_limit=LIMIT) as rt:
        assert torch.equal(run(model), expected)
        assert rt.totals.h2d_bytes > BLOCKS * WIDTH * WIDTH
        assert rt.totals.d2h_bytes == 0


def test_a_wrapper_follows_its_leaves_to_another_device():
    weight = quantised("int8, nested")[0].base.weight
    for leaf in leaves(weight):
        twinmem._core.assign_data(leaf, leaf.to("meta"))
    follow_leaves([weight])
    assert (weight.device.type, weight.tensor_impl.device.type) == ("meta", "meta")
    assert weight.dequantize().shape == (WIDTH, WIDTH)


def test_weights_of_a_subclass_that_train(device, tmp_path):
    training = pytest.importorskip("torchao.prototype.quantized_training")

    def build():
        model = wide_model()
        pytest.importorskip("torchao").quantize_(
            model, training.int8_weight_only_quantized_training()
        )
        return model

    def make(model):
        return torch.optim.SGD(model.parameters(), lr=1, foreach=False)

    expected = build().to(TORCH_DEVICE)
    train(expected, make(expected), range(3))
    model, limit = build(), 4 * WIDTH * WIDTH
    with twinmem.manage(model, optimizer := make(model), device, model_data_limit=limit) as rt:
        train(model, optimizer, range(2))
        rt.save(tmp_path)
        train(model, optimizer, range(5, 6))
        rt.load(tmp_path)
        train(model, optimizer, range(2, 3))
        assert rt.last_iteration.d2h_bytes_by_kind["gradient"] > 0
        with pytest.raises(twinmem.InvalidArgumentError, match="class Int8QuantizedTraining"):
            twinmem.optim.AdamW(model.parameters())
    assert_same_bits(values(model), values(expected))


def wide_model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16) for _ in range(BLOCKS)))


@pytest.mark.parametrize("way", ["checkpoint", "state dict"])
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_low_bit_state_moves_and_resumes(device, tmp_path, name, way):
    kind, limit = getattr(pytest.importorskip("torchao.optim"), name), 8 * WIDTH * WIDTH
    with torch.compiler.set_stance("force_eager"), no_warnings():
        plain = wide_model().to(TORCH_DEVICE)
        train(plain, plain_optimizer := kind(plain.parameters()), range(4))
        for steps in (range(2), range(2, 4)):
            optimizer = kind((model := wide_model()).parameters())
            with twinmem.manage(model, optimizer, device, model_data_limit=limit) as rt:
                if steps.start and way == "checkpoint":
                    rt.load(tmp_path)
                elif steps.start:
                    saved = torch.load(tmp_path / "state.pt", map_location="cpu")
                    model.load_state_dict(saved[0])
                    optimizer.load_state_dict(saved[1])
                    assert rt._core.holds(optimizer.state[model[0].weight]["exp_avg"].codes)
                train(model, optimizer, steps)
                moment = optimizer.state[model[0].weight]["exp_avg"]
                assert all(map(rt._core.holds, leaves(moment)))
                assert rt.last_iteration.h2d_bytes_by_kind["optimizer_state"] > 0
                rt.save(tmp_path)
                rt.load(tmp_path)
                assert optimizer.state[model[0].weight]["exp_avg"] is moment
                torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "state.pt")
    assert all(each.is_cpu for each in (moment, *leaves(moment)))
    assert_same_bits(values(model, optimizer), values(plain, plain_optimizer))


def test_the_first_step_makes_low_bit_state_a_batch_at_a_time(device):
    optimizer = pytest.importorskip("torchao.optim").AdamW8bit((model := wide_model()).parameters())
    new_buffer, loose = optimizer._new_buffer, []

    def counting(weight, signed):
        moments = (state.get("exp_avg") for state in optimizer.state.values())
        loose.append(
            sum(not rt._core.holds(leaves(each)[0]) for each in moments if each is not None)
        )
        return new_buffer(weight, signed)

    optimizer._new_buffer = counting
    with (
        torch.compiler.set_stance("force_eager"),
        twinmem.manage(model, optimizer, device, model_data_limit=8 * WIDTH * WIDTH) as rt,
    ):
        train(model, optimizer, range(1))
    assert max(loose) == 1


def test_a_wrapper_in_extra_comes_back(device, tmp_path):
    with twinmem.manage(nn.Linear(1, 1), device=device) as rt:
        rt.save(tmp_path, extra={"pair": TwoTensor(torch.ones(2), torch.zeros(2))})
        pair = rt.load(tmp_path)["pair"]
    assert (type(pair), pair.a.tolist(), pair.b.tolist()) == (TwoTensor, [1, 1], [0, 0])


class Opaque(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return opaque()


def opaque():
    return torch.Tensor._make_wrapper_subclass(Opaque, (4,), device=TORCH_DEVICE)


def test_what_cannot_be_taken_apart_is_named_by_its_class(device, tmp_path):
    model = nn.Linear(4, 4)
    model.bias = nn.Parameter(opaque(), requires_grad=False)
    with pytest.raises(twinmem.InvalidArgumentError, match="bias is of the class Opaque"):
        twinmem.manage(model, device=device)
    with twinmem.manage(nn.Linear(1, 1), device=device) as rt:
        for call in (
            lambda: rt.manage_module(model),
            lambda: rt.manage_tensors([opaque()]),
            lambda: rt.save(tmp_path, extra=opaque()),
        ):
            with pytest.raises(twinmem.InvalidArgumentError, match="of the class Opaque"):
                call()
    with pytest.raises(
        twinmem.InvalidArgumentError, match="Int8Tensor, which twinmem cannot shard"
    ):
        twinmem.manage(quantised("int8"), device=device, process_group=object())


def test_trusted_ops_write_only_what_their_schemas_say(device):
    library = torch.library.Library("twinmem_trusted", "DEF")
    library.define("total(Tensor values) -> Tensor")
    library.define("double(Tensor(a!) values) -> ()")
    library.impl("total", lambda values: values.sum(), "CompositeExplicitAutograd")
    library.impl("double", lambda values: [values.mul_(2), None][1], "CompositeExplicitAutograd")
    model = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
    with twinmem.manage(model, device=device) as rt:

        def copied_back_bytes(op):
            before = rt.totals.d2h_bytes
            op(model.weight)
            rt.suspend()
            return rt.totals.d2h_bytes - before

        ops = torch.ops.twinmem_trusted
        assert copied_back_bytes(ops.total) == model.weight.nbytes
        twinmem.trust_ops("twinmem_trusted")
        assert copied_back_bytes(ops.total) == 0
        assert copied_back_bytes(ops.double) == model.weight.nbytes
    for bad in ("", "mylib::scale", "c10d"):
        with pytest.raises(twinmem.InvalidArgumentError):
            twinmem.trust_ops(bad)
