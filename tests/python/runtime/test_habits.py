"""What PyTorch lets a user do to a Parameter, its data and gradient, a module and an optimizer.

Each habit interrupts training under a limit of half the weights, and must end as in plain PyTorch.
"""

import copy
import functools
import io
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.nn import utils
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim import swa_utils

import twinmem
from support import TORCH_DEVICE, WIDTH, mlp, mlp_loss, needs_torchscript, weight_bytes
from twins import assert_like_plain, evict_all, evicted_model, steps


def values(*shape):
    return torch.randn(shape or (WIDTH, WIDTH)).to(TORCH_DEVICE)


def indices():
    return torch.tensor([1, 5], device=TORCH_DEVICE)


with_either_optimizer = pytest.mark.parametrize("limit", ["half", "deferred"])


def assert_habit_is_safe(device, limit, habit):
    def run(model, optimizer, _):
        steps(model, optimizer)
        # With deferred updates the habit comes while they are pending.
        if limit != "deferred":
            evict_all(model)
        yield from habit(model, optimizer) or ()
        evict_all(model)
        mlp_loss(model).backward()
        steps(model, optimizer)

    assert_like_plain(device, run, limit)


WRITES = {
    "copy_": lambda t: t.copy_(torch.randn(WIDTH, WIDTH)),
    "operator": lambda t: t.__imul__(0.5),
    "index": lambda t: t.__setitem__(indices(), 0.25),
    "mask": lambda t: t.__setitem__(t > 0, 0.0),
    "out": lambda t: torch.mm(values(), values() / 99, out=t.detach()),
    "foreach": lambda t: torch._foreach_mul_([t], 0.5),
    "init": nn.init.orthogonal_,
    "random": lambda t: nn.init.trunc_normal_(t, std=0.1),
    "chunk": lambda t: t.chunk(2)[1].zero_(),
    "unbind": lambda t: next(iter(t)).fill_(1),
    "diagonal": lambda t: t.diagonal().fill_(1),
    "other dtype": lambda t: t.view(torch.int32).bitwise_and_(-256),
    "complex view": lambda t: torch.view_as_complex(t.view(-1, 2)).mul_(1j),
    "as_strided": lambda t: t.as_strided((4,), (9,), 3).zero_(),
    "new parameter": lambda t: nn.Parameter(t).mul_(2),
    "subclass": lambda t: t.as_subclass(type("Mine", (torch.Tensor,), {})).mul_(2),
    "alias by set_": lambda t: values().set_(t.detach()).mul_(2),
    "alias by data": lambda t: (other := values(), setattr(other, "data", t.data), other.mul_(2)),
    "running mean": lambda t: nn.functional.batch_norm(
        values(), t.detach()[0], t.detach()[1], training=True
    ),
    "max_norm": lambda t: nn.functional.embedding(indices(), t, max_norm=0.01),
    "assign data": lambda t: setattr(t, "data", values() / 9),
    "assign a view": lambda t: setattr(t, "data", values(3, WIDTH, WIDTH)[1].t()),
    "transpose data": lambda t: setattr(t, "data", t.data.t()),
    "set_": lambda t: t.set_(values() / 9),
    "t_": lambda t: t.t_(),
    "resize_": lambda t: t.data.resize_(2 * WIDTH, WIDTH)[0].zero_(),
}


@with_either_optimizer
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_weight_its_data_its_gradient_or_its_state(device, limit, write):
    @torch.no_grad()
    def habit(model, optimizer):
        weights = [block[0].weight for block in model]
        state = optimizer.state[weights[3]]["exp_avg"]
        for tensor in (weights[0], weights[1].data, weights[2].grad, state):
            # Now it is on the device and clean, so that a write which goes unseen is lost.
            tensor.sum()
            WRITES[write](tensor)
            evict_all(model)
            yield tensor

    assert_habit_is_safe(device, limit, habit)


def habit(function):
    HABITS[function.__name__] = function


HABITS = {}


@habit
def reading(model, _):
    weight = model[0][0].weight
    yield weight[0, 0].item()
    yield float(f"{weight[1, 1]:.3f}")
    yield weight.detach().double()
    yield torch.equal(weight, model[1][0].weight)
    yield torch.tensor(weight.tolist())
    yield torch.cat([weight, model[1][0].weight])
    yield pickle.loads(pickle.dumps(weight))
    yield copy.copy(weight)
    yield torch.from_dlpack(weight.detach()).clone()
    yield weight.detach().to_sparse().to_dense()
    yield weight.untyped_storage().cpu().tolist()


@habit
def making_tensors_like_a_weight(model, _):
    weight = model[0][0].weight
    yield weight.new_tensor([1.5])
    yield weight.new_tensor(2, dtype=torch.long, device="cpu")
    yield weight.data.new(2, 3).zero_()
    yield weight.grad.new([0.5])
    yield weight.new(weight.detach())

    def add_one(tensor):
        return tensor + tensor.new_tensor([1.0]) + tensor.new(1).zero_()

    yield torch.compile(add_one, backend="aot_eager", fullgraph=True)(weight.detach())


@habit
def a_view_kept_across_steps(model, optimizer):
    view, state = model[0][0].weight.detach()[2], model.state_dict()
    steps(model, optimizer)
    return [view, *state.values()]


@habit
def data_swapped_and_put_back(model, _):
    kept = [weight.data for weight in model.parameters()]
    for weight in model.parameters():
        weight.data = weight.data * 0.5
    with torch.no_grad():
        yield mlp_loss(model)
    for weight, old in zip(model.parameters(), kept, strict=True):
        weight.data = old


@habit
def data_that_the_user_still_writes(model, optimizer):
    model[0][0].weight.data = mine = values() / 9
    steps(model, optimizer)
    mine.mul_(0.5)
    steps(model, optimizer)
    yield mine


@habit
def a_late_tie(model, optimizer):
    # One foreach kernel would race with itself on the shared memory.
    optimizer.param_groups[0]["foreach"] = False
    model[1][0].weight = model[0][0].weight
    model[3][0].weight.data = model[2][0].weight.data


@habit
def a_flat_vector(model, _):
    flat = torch.cat([weight.detach().flatten().clone() for weight in model.parameters()])
    utils.vector_to_parameters(flat * 0.5, model.parameters())


@habit
def freezing_and_thawing(model, optimizer):
    model[:4].requires_grad_(False)
    steps(model, optimizer)
    model.requires_grad_()


@habit
def gradients_assigned_and_deleted(model, optimizer):
    model[0][0].weight.grad = values()
    model[1][0].weight.grad = model[2][0].weight.grad
    del model[3][0].weight.grad
    utils.clip_grad_value_(model.parameters(), 0.01, foreach=True)
    yield utils.get_total_norm([w.grad for w in model[4:].parameters()], float("inf"))
    optimizer.step()


@habit
def gradients_kept_after_zero_grad(model, optimizer):
    kept = [weight.grad for weight in model.parameters()]
    steps(model, optimizer)
    return kept


@habit
def gradients_with_a_graph(model, optimizer):
    for _ in range(2):
        mlp_loss(model).backward(create_graph=True)
    sum(weight.grad.square().sum() for weight in model.parameters()).backward()
    optimizer.step()


@habit
def gradients_that_share_a_buffer(model, optimizer):
    optimizer.zero_grad()
    for _ in range(2):
        torch.cat([block[0].bias for block in model]).square().sum().backward()
    optimizer.step()


@habit
def tensor_hooks(model, optimizer):
    model[0][0].weight.register_hook(lambda gradient: gradient * 2)
    model[1][0].weight.register_post_accumulate_grad_hook(lambda w: (w.grad.neg_(), None)[1])
    removed = model[2][0].weight.register_post_accumulate_grad_hook(lambda w: w.grad.zero_() and 0)
    removed.remove()
    steps(model, optimizer)


@habit
def module_hooks(model, _):
    model[0].register_forward_pre_hook(lambda m, inputs: inputs[0] + m[0].bias, prepend=True)
    model[1].register_forward_hook(lambda m, _, output: output @ m[0].weight)
    model[2].register_full_backward_hook(lambda m, into, _: (into[0] * m[0].bias,))


@habit
def a_step_inside_backward(model, optimizer):
    def step(weight):
        torch.optim.SGD([weight], 0.1).step()
        weight.grad = None

    handles = [w.register_post_accumulate_grad_hook(step) for w in model.parameters()]
    mlp_loss(model).backward()
    for handle in handles:
        handle.remove()


@habit
def saved_tensor_hooks(model, _):
    with torch.autograd.graph.save_on_cpu():
        mlp_loss(model).backward()
    with torch.autograd.set_detect_anomaly(True):
        mlp_loss(model).backward()


@habit
def moving_to_where_it_is(model, _):
    model.to(TORCH_DEVICE).float().train()


@habit
def a_trip_to_the_cpu(model, _):
    yield model.cpu()(torch.randn(2, WIDTH))
    model.to(TORCH_DEVICE)


@habit
def a_trip_to_another_dtype(model, _):
    yield mlp_loss(model.bfloat16())
    model.float()


@habit
def to_empty_and_reset(model, _):
    model.to_empty(device=TORCH_DEVICE).zero_grad()
    model.apply(lambda module: getattr(module, "reset_parameters", list)())


@habit
def assigning_a_state_dict(model, optimizer):
    state = {name: tensor * 0.5 for name, tensor in model.state_dict().items()}
    model.load_state_dict(state, assign=True)
    optimizer.add_param_group({"params": list(model.parameters())})


@habit
def surgery(model, optimizer):
    del model[2]
    model[3][0] = nn.Linear(WIDTH, WIDTH).to(TORCH_DEVICE)
    model.append(nn.Linear(WIDTH, WIDTH).to(TORCH_DEVICE))
    optimizer.add_param_group({"params": [*model[3][0].parameters(), *model[-1].parameters()]})
    steps(model, optimizer)


@habit
def reparametrising(model, optimizer):
    parametrizations.spectral_norm(model[1][0])
    parametrizations.weight_norm(model[2][0])
    prune.l1_unstructured(model[3][0], "weight", 0.5)
    steps(model, optimizer)
    parametrize.remove_parametrizations(model[1][0], "weight")
    prune.remove(model[3][0], "weight")


@habit
def function_transforms(model, _):
    def loss(weights, row):
        return torch.func.functional_call(model, weights, row).square().sum()

    weights = {name: weight.detach() for name, weight in model[:1].named_parameters()}
    yield from torch.vmap(torch.func.grad(loss), (None, 0))(weights, values(3, WIDTH)).values()
    yield from torch.func.jvp(model, (values(),), (values(),))
    yield torch.func.jacrev(model)(values(WIDTH))


@habit
def lending_other_weights(model, _):
    flat = values(2, WIDTH, WIDTH).requires_grad_()
    lent = {"0.0.weight": flat[0], "1.0.weight": flat[1]}
    torch.func.functional_call(model, lent, values()).sum().backward()
    yield flat.grad


@habit
def averaging(model, optimizer):
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    for _ in range(2):
        average.update_parameters(model)
        steps(model, optimizer, 1)
    yield average(values())


@habit
def compiling_the_whole_model(model, optimizer):
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager")
    steps(compiled, optimizer)


@habit
def profiling(model, optimizer):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        steps(model, optimizer, 1)
    yield counter.get_total_flops()


@habit
def other_threads(model, _):
    inputs, outputs = values(), {}

    @torch.no_grad()
    def work(index):
        outputs[index] = model[index](inputs)

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return outputs[0], outputs[1]


@habit
def optimizer_state_reloaded(model, optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    for state in saved["state"].values():
        state["exp_avg"] = state["exp_avg"].cpu()
    steps(model, optimizer)
    optimizer.load_state_dict(saved)
    steps(model, optimizer, 1)
    optimizer.load_state_dict(optimizer.state_dict())


@habit
def optimizer_state_replaced_or_cleared(model, optimizer):
    optimizer.state[model[0][0].weight]["exp_avg"] = values()
    del optimizer.state[model[1][0].weight]
    steps(model, optimizer)
    optimizer.state.clear()


@habit
def optimizer_hooks_and_wrappers(model, optimizer):
    seen = []
    optimizer.register_step_pre_hook(lambda o, *_: seen.append(len(o.param_groups[0]["params"])))
    optimizer.register_step_post_hook(lambda *_: seen.append(model[7][0].weight.sum()))
    optimizer.step = functools.partial(optimizer.step)
    steps(model, optimizer)
    return seen


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph", "ignore:Anomaly")
@with_either_optimizer
@pytest.mark.parametrize("name", HABITS)
def test_a_habit(device, limit, name):
    assert_habit_is_safe(device, limit, HABITS[name])


def test_a_sparse_embedding(device):
    def build():
        return nn.ModuleList([mlp(), nn.Embedding(32, WIDTH, sparse=True)])

    def run(model, optimizer, _):
        steps(model, optimizer, 3, lambda m: m[0](m[1](indices())).square().sum())
        model.zero_grad()

    assert_like_plain(device, run, build=build, optimizer=lambda m: torch.optim.SGD(m.parameters()))


@needs_torchscript
def test_a_scripted_block(device):
    def build():
        model = mlp()
        model[2] = torch.jit.script(model[2][0])
        return model

    assert_like_plain(device, lambda model, optimizer, _: steps(model, optimizer), build=build)


def test_a_cast_keeps_the_limit_as_it_goes(device):
    with evicted_model(device) as (model, _, rt):
        model.zero_grad()
        others = device.allocated_bytes - rt.model_bytes()
        with device.scope():
            model.double()
        assert device.allocated_bytes - others <= weight_bytes(mlp()) // 2 + 4096


def test_data_assigned_at_a_tight_limit_is_in_no_other_weights_way(device):
    model = nn.Sequential(nn.Embedding(128, 32), nn.Linear(32, 64), nn.Linear(64, 32))
    with twinmem.manage(model.requires_grad_(False), None, device, model_data_limit=20000) as rt:
        model(indices())
        model[2].weight.data = model[2].weight.data * 0
        assert torch.equal(model(indices())[0], model[2].bias)
        assert rt.totals.peak_model_bytes <= 20000


def test_a_pickled_model_needs_no_twinmem(device):
    with evicted_model(device) as (model, _, _):
        file = io.BytesIO()
        torch.save(model, file)
        assert b"twinmem" not in file.getvalue()
        file.seek(0)
        loaded, inputs = torch.load(file, weights_only=False), values()
        assert torch.equal(loaded(inputs), model(inputs))


def test_a_module_added_later_is_managed_by_name(device):
    with evicted_model(device) as (model, _, rt):
        held = rt.model_bytes("host") + rt.model_bytes()
        model.add_module("adapter", nn.Linear(WIDTH, WIDTH).to(TORCH_DEVICE))
        optimizer = torch.optim.SGD(model.adapter.parameters())
        rt.manage_optimizer(optimizer)
        assert rt.model_bytes("host") + rt.model_bytes() == held + weight_bytes(model.adapter)
        with pytest.raises(twinmem.OutOfMemoryError, match="model_data_limit"), rt.use(model):
            pass


def test_a_write_that_only_the_version_counter_tells_of(device):
    class Decaying(nn.Linear):
        def forward(self, inputs):
            self.weight.untyped_storage().copy_((self.weight.detach() * 0.5).untyped_storage())
            torch.autograd.graph.increment_version(self.weight)
            return super().forward(inputs)

    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(Decaying(WIDTH, WIDTH) for _ in range(8)))

    assert_like_plain(device, lambda model, optimizer, _: steps(model, optimizer), build=build)


def test_an_op_that_keeps_a_pointer_to_its_argument(device):
    model = nn.ParameterList([torch.randn(6, 2, 4).log_softmax(-1)])
    model.append(nn.Parameter(torch.tensor([5, 6]), requires_grad=False))
    targets = torch.tensor([[1, 2], [3, 1]], device=TORCH_DEVICE)

    @torch.no_grad()
    def loss():
        return nn.functional.ctc_loss(model[0], targets, model[1], torch.tensor([2, 2]))

    model.to(TORCH_DEVICE)
    expected = loss()
    with twinmem.manage(model, device=device, policy="cpu"):
        model[1].sum()
        assert loss() == expected
