"""Runs one piece of user code twice, with and without twinmem, and compares the bits."""

import contextlib
import re
import tempfile

import pytest
import torch

import twinmem
from support import TORCH_DEVICE, assert_same_bits, mlp, mlp_loss, snapshot, weight_bytes

at_each_limit = pytest.mark.parametrize(
    "limit", ["all", "half", "least", "deferred", "activations", "disk"]
)


class EvictAll(twinmem.PlacementPolicy):
    """Leaves nothing on the device but what is in use and the next two tensors, of any kind."""

    places_activations = True

    def prefetch(self, context):
        return self._next if context.on_trace else ()

    def budget_bytes(self, context):
        self._next = []
        if context.on_trace:
            if context.trace is not getattr(self, "_trace", None):
                self._trace, self._ids = context.trace, [use.id for use in context.trace.uses]
            self._next = self._ids[context.compute_index + 1 :][:2]
        ahead = sum(context.tensor(each).bytes for each in self._next)
        return context.model_bytes - context.held_bytes + context.demand_bytes + ahead

    def evict(self, request):
        return request.candidates.by(twinmem.Order.FURTHEST_NEXT_USE).take(request.needed_bytes)


def stressed(runtime):
    """Has a small model treated as a large one: see `Activations::stress`."""
    runtime._core.stress_activations()
    return runtime


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2)


def deferred_adamw(model):
    return twinmem.optim.AdamW(model.parameters(), lr=1e-2, max_grad_norm=0.5)


def sgd(model):
    """Unlike Adam, it shows a gradient of the wrong scale in the weights."""
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


class NoRuntime:
    def use(self, tensors, write=False):
        return contextlib.nullcontext()

    def manage_optimizer(self, optimizer):
        pass

    def end_iteration(self):
        pass


def outcome(run, model, optimizer, runtime):
    """All model data after `run`, and copies of what it returned or yielded along the way."""
    torch.manual_seed(1)
    seen = [
        torch.as_tensor(value).detach().clone() for value in run(model, optimizer, runtime) or ()
    ]
    return snapshot(model, optimizer) | {f"seen {i}": value.cpu() for i, value in enumerate(seen)}


def plain_outcome(run, build=mlp, optimizer=adamw):
    model = build().to(TORCH_DEVICE)
    return outcome(run, model, optimizer(model), NoRuntime())


def largest_op_bytes(model):
    """The most that one op may need: a weight, its gradient, three moments and the buffers."""
    largest = max(weight.nbytes for weight in model.parameters())
    return 5 * largest + sum(buffer.nbytes for buffer in model.buffers())


def assert_like_plain(device, run, limit="half", build=mlp, optimizer=adamw, **options):
    """`run(model, optimizer, runtime)` must leave the same bits as in plain PyTorch.

    "half" is half of the weights, and "deferred" is the same with twinmem's AdamW in place of
    `adamw` or `sgd`. A number is that many bytes. Under these, running out of memory fails the
    test. "least" is the lowest limit that works: it is found by doing what each refusal says, and
    must stay within `largest_op_bytes`. With "activations", a policy evicts all model data and
    activations that are not in use, and each result is kept that can be. "disk" is "half" with
    a host that holds two of the largest weight, and a disk below it. Returns the closed runtime.
    """
    stress = limit == "activations"
    if stress:
        limit, options = "all", {"policy": EvictAll()} | options
    if limit == "disk":
        host_limit = 2 * (max(weight.nbytes for weight in build().parameters()) + 4096)
        limit, options = "half", {"host_limit": host_limit, "disk": tempfile.gettempdir()} | options
    if limit == "deferred":
        limit, optimizer = "half", deferred_adamw if optimizer in (adamw, sgd) else optimizer
    expected = plain_outcome(run, build, optimizer)
    most = None
    while True:
        model = build()
        named = {"all": None, "half": weight_bytes(model) // 2, "least": 2}
        most, bound = most or named.get(limit, limit), largest_op_bytes(model)
        stepper = optimizer(model)
        try:
            with twinmem.manage(model, stepper, device, model_data_limit=most, **options) as rt:
                if stress:
                    stressed(rt)
                assert_same_bits(outcome(run, model, stepper, rt), expected)
        except twinmem.OutOfMemoryError as refusal:
            if limit != "least":
                raise
            needed = int(re.search(r"at least (\d+) bytes", str(refusal))[1])
            if not most < needed <= bound:
                raise
            most = needed
            continue
        if most is not None or stress:
            assert rt.totals.evictions > 0
        if "disk" in options:
            assert rt.totals.disk_written_bytes > 0
            assert rt.totals.peak_host_bytes <= options["host_limit"]
        if most is not None:
            assert rt.totals.peak_model_bytes <= most
        assert_same_bits(snapshot(model), {name: expected[name] for name in snapshot(model)})
        return rt


def evict_all(model):
    """Under a limit of half or less, this takes each tensor off the device at least once."""
    for _ in range(2):
        for weight in model.parameters():
            weight.detach().sum()


def steps(model, optimizer, count=2, loss_of=mlp_loss):
    for _ in range(count):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()


@contextlib.contextmanager
def evicted_model(device):
    """A model that has trained under a limit of half its weights, its optimizer and its runtime."""
    model = mlp()
    optimizer = adamw(model)
    with twinmem.manage(model, optimizer, device, model_data_limit=weight_bytes(model) // 2) as rt:
        steps(model, optimizer)
        yield model, optimizer, rt
