"""The parameter tracer: Gemini's figures, and a model that comes back as it was."""

import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import twinmem
from support import (
    TORCH_DEVICE,
    assert_same_bits,
    llama,
    mlp,
    mlp_loss,
    needs_torchscript,
    snapshot,
    train,
    weight_bytes,
)
from twinmem import ParameterTracer, TrainingPhase


class Repeated(nn.Module):
    """Calls a b a b c, and each pair through `wrap`."""

    def __init__(self, wrap=lambda pair, x: pair(x)):
        super().__init__()
        self.c, self.b, self.a = nn.Linear(5, 2), nn.Linear(5, 5), nn.Linear(5, 5)
        self.wrap = wrap

    def forward(self, x):
        for _ in range(2):
            x = self.wrap(lambda x: self.b(self.a(x)), x)
        return self.c(x)


class Log(twinmem.OpHook):
    def __init__(self):
        self.calls = []

    def note(self, mark, op):
        self.calls.append(mark + next(iter(op.parameters))[0])

    def pre_forward(self, op):
        self.note("(", op)

    def post_forward(self, op):
        self.note(")", op)

    def pre_backward(self, op):
        self.note("[", op)

    def post_backward(self, op):
        self.note("]", op)


def trace(model, device, *inputs, dtype=torch.float16, hooks=()):
    tracer = ParameterTracer(model, dtype, device, hooks)
    tracer.backward(tracer(*inputs).float().sum())
    return tracer


def test_geminis_simple_model(device):
    model = nn.Sequential(
        nn.Embedding(20, 4),
        nn.Linear(4, 8),
        nn.LayerNorm(8),
        nn.Linear(8, 4),
        nn.LayerNorm(4),
        nn.Linear(4, 4),
    )
    tracer = trace(model, device, torch.randint(20, (16,)))
    assert tracer.model_data_list == [160, 80, 32, 72, 16, 40, 80, 32, 144, 64, 160, 320]
    assert len(tracer.non_model_data_list) == 12
    assert [op.name for op in tracer.ops[:3]] == [
        "aten::embedding",
        "aten::linear",
        "aten::layer_norm",
    ]


def test_geminis_repeated_model_with_hooks_and_order(device):
    model, log = Repeated(), Log()
    tracer = trace(model, device, torch.ones(3, 5), hooks=[log])
    assert tracer.model_data_list == [60, 60, 60, 60, 24, 48, 120, 180, 240, 180]
    assert "".join(log.calls) == "(a)a(b)b(a)a(b)b(c)c[c]c[b]b[a]a[b]b[a]a"
    assert list(tracer.parameter_order) == [f"{m}.{p}" for m in "abc" for p in ("weight", "bias")]
    assert tracer.parameter_order["a.bias"] is model.a.bias
    first = tracer.model_data_list
    tracer.backward(tracer(torch.ones(3, 5)).sum())
    assert tracer.model_data_list == first


def test_frozen_parameters_are_charged_no_gradient(device):
    model = Repeated()
    model.a.requires_grad_(False)
    model.b.bias.requires_grad_(False)
    tracer = trace(model, device, torch.ones(3, 5))
    assert tracer.model_data_list[5:] == [48, 110, 110, 160]


@pytest.mark.parametrize(
    ("reentrant", "kinds", "charges"),
    [
        (True, "B FFBB FFBB", [48, 60, 60, 120, 120, 60, 60, 120, 120]),
        (False, "B BFFB BFFB", [48, 120, 60, 60, 180, 240, 180, 180, 180]),
    ],
)
def test_recomputation_is_charged_as_forward(device, reentrant, kinds, charges):
    model, log = Repeated(lambda pair, x: checkpoint(pair, x, use_reentrant=reentrant)), Log()
    inputs = torch.ones(3, 5, requires_grad=True)
    tracer = trace(model, device, inputs, hooks=[log])
    later = [op for op in tracer.ops if op.phase == TrainingPhase.BACKWARD]
    assert "".join("B" if op.backward else "F" for op in later) == kinds.replace(" ", "")
    assert [op.model_bytes for op in later] == charges
    assert [sum(call[0] == mark for call in log.calls) for mark in "()[]"] == [9, 9, 5, 5]
    assert inputs.grad is None


def test_non_model_data_is_the_peak_until_the_next_op_less_model_data(device):
    class Spiky(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            torch.empty(1 << 20, dtype=torch.uint8, device=x.device)
            return x

    model = nn.Sequential(nn.Linear(128, 128), Spiky(128, 128), nn.Linear(128, 128))
    row = 128 * 4
    with torch.no_grad(), ParameterTracer(model, device=device) as tracer:
        # The first run gives a GPU its workspaces.
        tracer(torch.ones(2, 128))
        tracer.close()
        other = device.allocated_bytes
        tracer(torch.ones(2, 128))
    first, second, third = (bytes - other for bytes in tracer.non_model_data_list)
    assert first >= 4 * row
    assert third >= 6 * row
    assert second == 6 * row + (1 << 20) or (TORCH_DEVICE.type == "cuda" and second > 1 << 20)


def test_a_model_that_does_not_fit_is_traced_and_gradients_are_freed(device):
    model = mlp(16, 256)
    trace(mlp(1), device, torch.ones(2, 64), dtype=None)
    other = device.allocated_bytes
    monitor = twinmem.SyncMemoryMonitor(device)
    if TORCH_DEVICE.type == "cpu":
        device.set_memory_fraction(weight_bytes(model) / 5 / device.total_bytes)
    monitor.start()
    tracer = trace(model, device, torch.ones(2, 256), dtype=None)
    assert monitor.finish() - other < weight_bytes(model) / 2
    assert len(tracer.ops) == 64
    assert device.allocated_bytes == other


def test_a_tied_llama_computes_on_its_real_values(device):
    model = llama(num_hidden_layers=2)
    tokens = torch.randint(128, (2, 8))
    expected = llama(num_hidden_layers=2).to(TORCH_DEVICE)(
        tokens.to(TORCH_DEVICE), labels=tokens.to(TORCH_DEVICE)
    )
    tracer = ParameterTracer(model, device=device)
    loss = tracer(input_ids=tokens, labels=tokens).loss
    assert torch.equal(loss, expected.loss)
    tracer.backward(loss)
    assert tracer.parameter_order.keys() == dict(model.named_parameters()).keys()
    # The head's share of the tied gradient waits for the embedding's.
    assert tracer.model_data_list[-1] == 3 * model.lm_head.weight.nbytes


def test_views_and_custom_functions_are_seen(device):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(context, gradient):
            x, weight = context.saved_tensors
            return gradient * weight, (gradient * x).sum(0)

    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrix, self.scale = nn.Parameter(torch.eye(4)), nn.Parameter(torch.ones(4))

        def forward(self, x):
            x = x.type_as(self.scale) + torch.zeros_like(self.scale)
            return Scale.apply(x @ self.matrix.t(), self.scale)

    assert trace(Odd(), device, torch.ones(2, 4)).model_data_list == [32, 8, 16, 64]


class Restless(nn.Module):
    """Changes all that a forward can."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 6, max_norm=0.1)
        self.rest = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 2))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, batch, fail=False):
        assert batch["offset"].dtype == self.calls.dtype == torch.bfloat16
        self.calls = self.calls + random.random()
        self.register_buffer("cache", batch["offset"])
        output = self.rest(self.table(batch["ids"]) + batch["offset"])
        if fail:
            raise ArithmeticError
        return output


@pytest.mark.parametrize("end", ["backward", "forward fails", "hook fails", "close", "drop"])
def test_the_model_comes_back_bit_for_bit(device, end):
    class Failing(twinmem.OpHook):
        def post_backward(self, op):
            raise ArithmeticError

    def state():
        generator = torch.cuda if TORCH_DEVICE.type == "cuda" else torch
        return snapshot(model) | {
            "generator": generator.get_rng_state(),
            "python": torch.tensor(random.getstate()[1]),
            "addresses": torch.tensor([t.data_ptr() for t in model.state_dict().values()]),
        }

    model = Restless()
    model.table.weight.grad = torch.ones(8, 6)
    batch = {"ids": torch.arange(4), "offset": torch.ones(6)}
    before, keys = state(), torch._C._dispatch_tls_local_include_set()
    tracer = ParameterTracer(model, torch.bfloat16, device, [Failing()] * (end == "hook fails"))
    if end.endswith("fails"):
        with pytest.raises(ArithmeticError):
            tracer.backward(tracer(batch, fail=end == "forward fails").sum())
    elif end == "backward":
        tracer.backward(tracer(batch).sum())
    else:
        tracer(batch)
        tracer.close() if end == "close" else (tracer := None)
    assert_same_bits(state(), before)
    assert torch._C._dispatch_tls_local_include_set() == keys
    model.rest(torch.randn(4, 6)).sum().backward()
    assert model.rest[2].weight.grad.dtype == torch.float32


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@needs_torchscript
def test_a_scripted_model_is_traced(device):
    model = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    before = snapshot(model)
    assert trace(model, device, torch.randn(2, 4), dtype=None).model_data_list == [80, 32, 64, 160]
    assert_same_bits(snapshot(model), before)


def test_training_after_tracing_is_as_without(device):
    results = []
    for traced in (False, True):
        model = mlp(2)
        optimizer = torch.optim.AdamW(model.parameters())
        if traced:
            trace(model, device, torch.ones(2, 64))
        with twinmem.manage(model, optimizer, device, policy="cpu"):
            train(model, optimizer, mlp_loss, steps=2)
        results.append(snapshot(model, optimizer))
    assert_same_bits(*results)


def test_phases_switch_in_scopes(device):
    with ParameterTracer(nn.Linear(2, 2), device=device) as tracer:
        with tracer.switch_phase(TrainingPhase.BACKWARD):
            with tracer.switch_phase(TrainingPhase.FORWARD):
                tracer(torch.ones(2))
            assert tracer.phase == TrainingPhase.BACKWARD
            tracer(torch.ones(2))
        assert tracer.phase == TrainingPhase.FORWARD
    assert [op.phase for op in tracer.ops] == [TrainingPhase.FORWARD, TrainingPhase.BACKWARD]
    assert tracer.model_data_list == [24, 24]


def test_misuse_is_refused(device):
    model, x = nn.Linear(2, 2), torch.ones(2)
    tracer = ParameterTracer(model, device=device)
    with pytest.raises(twinmem.StateError, match="no open run"):
        tracer.backward(x)
    with pytest.raises(twinmem.InvalidArgumentError, match="one element"):
        tracer.backward(tracer(x))
    with pytest.raises(twinmem.InvalidArgumentError, match="floating"):
        ParameterTracer(model, torch.int8, device)
    with pytest.raises(twinmem.InvalidArgumentError, match="meta"):
        ParameterTracer(nn.Linear(2, 2, device="meta"), device=device)(x)
    with tracer:
        tracer(x)
        with pytest.raises(twinmem.StateError, match="another parameter tracer"):
            ParameterTracer(nn.Linear(2, 2), device=device)(x)

    class Closing(twinmem.OpHook):
        def pre_forward(self, op):
            tracer.close()

    tracer.add_hook(Closing())
    with pytest.raises(twinmem.StateError, match="a hook cannot end the run"):
        tracer(x)
    with twinmem.manage(model, device=device), pytest.raises(twinmem.StateError, match="managed"):
        tracer(x)
